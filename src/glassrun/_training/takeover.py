"""Lets a command take a script's Trainer at its start, as a debugger would."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# It is called in place of training, with the Trainer, and ends the script by raising.
on_start: ContextVar[Callable[[Any], None] | None] = ContextVar("on_start", default=None)
