"""Decoding and scoring, for any model that maps tokens to the logits of the next ones."""

from glassrun._tasks.decoding.cache import KeyValueCache
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._tasks.decoding.search import generate
from glassrun._tasks.decoding.text import decode, score

__all__ = ["DecodeOptions", "KeyValueCache", "decode", "generate", "score"]
