"""Decoding and scoring, for any model that maps tokens to the logits of the next ones."""

from glassrun._pipeline.decoding.cache import KeyValueCache
from glassrun._pipeline.decoding.options import DecodeOptions
from glassrun._pipeline.decoding.search import generate
from glassrun._pipeline.decoding.text import decode, score

__all__ = ["DecodeOptions", "KeyValueCache", "decode", "generate", "score"]
