"""The compiled loops of event files where they were built, and otherwise plain Python."""

import contextlib
import importlib
from typing import TYPE_CHECKING

from glassrun.records._kernel import COMPILED
from glassrun.summary import _plain as codec

__all__ = ["codec"]

if COMPILED and not TYPE_CHECKING:
    with contextlib.suppress(ImportError):
        codec = importlib.import_module("glassrun.summary._events")
