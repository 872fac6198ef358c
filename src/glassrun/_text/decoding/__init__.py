"""Decoding and scoring, for any model that maps tokens to the logits of the next ones."""

from glassrun._text.decoding.cache import KeyValueCache
from glassrun._text.decoding.options import DecodeOptions
from glassrun._text.decoding.search import generate
from glassrun._text.decoding.text import decode, score

__all__ = ["DecodeOptions", "KeyValueCache", "decode", "generate", "score"]
