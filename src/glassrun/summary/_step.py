"""The step that a summary gets when its caller names none. The trainer sets it."""

from contextvars import ContextVar

current_step: ContextVar[int | None] = ContextVar("current_step", default=None)
