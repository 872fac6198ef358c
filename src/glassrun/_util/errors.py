"""The errors and warnings that users see, and helpers that make them say what to do."""

import difflib
import importlib
import logging
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

from glassrun._util.redaction import redacted


class _NoticeHandler(logging.Handler):
    """Notices reach standard error with no set-up, unless the program already logs there."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if sys.stderr not in streams and sys.stdout not in streams:
            print(record.getMessage(), file=sys.stderr, flush=True)


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), ()
    return True


log = logging.getLogger("glassrun")
log.addFilter(_redact)
log.addHandler(_NoticeHandler())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


class GlassrunError(ValueError):
    """Raised for input that glassrun cannot use. The message says why, and how to correct it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*map(redacted, args))


class GlassrunWarning(UserWarning):
    """Warns that glassrun goes on, but perhaps not in the way that you meant."""


def warn(message: str) -> None:
    warnings.warn(redacted(message), GlassrunWarning, stacklevel=3)


@contextmanager
def write_errors_tolerated() -> Iterator[None]:
    """Summaries that cannot be written yet are kept for later, so training need not stop."""
    try:
        yield
    except OSError as error:
        warn(f"{error}. Training goes on.")


@contextmanager
def silenced() -> Iterator[None]:
    """Drop notices and warnings, for work that repeats what has said them already."""

    def drop(record: object) -> bool:
        return False

    log.addFilter(drop)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.removeFilter(drop)


in_command: ContextVar[bool] = ContextVar("in_command", default=False)


def option(name: str, value: object = ...) -> str:
    """An option as the caller would write it: a flag in a command, and a keyword in Python."""
    if in_command.get():
        flag = f"--{name.replace('_', '-')}"
        return flag if value is ... or value is True else f"{flag} {shlex.quote(str(value))}"
    return f"`{name}`" if value is ... else f"{name}={value!r}"


@contextmanager
def flags_as_options(names: Iterable[str]) -> Iterator[None]:
    """A problem words its errors for the command line. Respell these flags for whoever called."""
    try:
        yield
    except GlassrunError as error:
        for name in names:
            flag = rf"(?<![\w-])--{name.replace('_', '-')}(?![\w-])"
            error.args = (re.sub(flag, option(name), str(error)),)
        raise


def unknown_name(what: str, name: str, valid: Iterable[str]) -> GlassrunError:
    """The error for a name that is not among `valid`, offering the nearest ones."""
    names = sorted(valid)
    near = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
    if near:
        hint = f"Did you mean {' or '.join(map(repr, near))}?"
    elif names:
        hint = f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else '.'}"
    else:
        hint = "There are none."
    return GlassrunError(f"Unknown {what} {name!r}. {hint}")


def which_problem(names: Sequence[str]) -> GlassrunError:
    """The error for a model of several problems that has not been told which is meant."""
    how = f"--problem {names[0]}" if in_command.get() else f"Run(run_dir, problem={names[0]!r})"
    return GlassrunError(f"The model has learnt {', '.join(names)}. Say which is meant: {how}.")


def lacking(place: object, what: str, name: str, present: Iterable[str]) -> GlassrunError:
    """The error for a file without something that is needed, listing the likest names first."""
    names = list(present)
    names = difflib.get_close_matches(name, names, n=20, cutoff=0) + ["..."] * (len(names) > 20)
    return GlassrunError(
        f"{place} lacks the {what} {name!r}." + f" It has: {', '.join(names)}." * bool(names)
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise GlassrunError(
            f"This needs {error.name}, from the {extra!r} extra. "
            f'In your clone of glassrun, run: pip install ".[{extra}]"'
        ) from error
