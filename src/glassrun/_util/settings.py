"""Reads and checks settings: text from the command line, and values from Python."""

import dataclasses
import enum
import functools
import inspect
import re
import types
import typing
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeVar

from glassrun._util.errors import GlassrunError, option, unknown_name
from glassrun._util.redaction import redacted

T = TypeVar("T")
NoneAsWord = typing.Literal["none"]
"""In a union with None, it keeps the word from being read as that."""
_PLAIN = (bool, int, float, str, timedelta, types.NoneType, ...)


class AtResume(enum.Enum):
    """What a resume makes of a setting. It stands in the setting's `Annotated` type."""

    FIXED = "a change is refused"
    CHANGEABLE = "a change is applied and announced"
    REPLAYED = "as CHANGEABLE, but it shapes a step, so a replay takes it as it was then"
    FORGOTTEN = "it belongs to one attempt, and `train` does not store it"


@dataclasses.dataclass(frozen=True)
class Flag:
    """A setting's place in a command's help, and its spellings if they are not just its name."""

    panel: str | None = None
    spellings: tuple[str, ...] = ()

    def spelled(self, *spellings: str) -> "Flag":
        return Flag(self.panel, spellings)


def marked(cls: type, *marks: AtResume) -> set[str]:
    """The fields that carry any of `marks`, in this class or in one that it derives from."""
    return {
        name
        for base in cls.__mro__
        for name, hint in inspect.get_annotations(base).items()
        if any(mark in getattr(hint, "__metadata__", ()) for mark in marks)
    }


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def parse_overrides(text: str) -> dict[str, Any]:
    """`a=1,b=[2,3]` as `{"a": "1", "b": ["2", "3"]}`. `checked` gives the values their types."""
    overrides: dict[str, Any] = {}
    for item in filter(str.strip, re.split(r",(?![^\[]*\])", text)):
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not name:
            raise GlassrunError(f"Cannot read {item!r} in {text!r}. Write it as a=1,b=[2,3].")
        overrides[name] = parse_value(value)
    return overrides


def parse_value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return [parse_value(item.strip()) for item in text[1:-1].split(",") if item.strip()]
    return text.strip("'\"")


def parse_period(name: str, text: object) -> int | timedelta:
    """`500` is a number of steps; `30s`, `5m` and `2h` are times."""
    match = re.fullmatch(r"(\d+)|(\d*\.?\d+)([smh])", str(text))
    if match is None:
        raise GlassrunError(
            f"{option(name)} cannot be {text!r}. Give steps (500) or a time (30s, 5m, 2h)."
        )
    if match[1]:
        return int(match[1])
    return timedelta(seconds=float(match[2]) * {"s": 1, "m": 60, "h": 3600}[match[3]])


def checked(what: str, name: str, value: Any, annotation: Any) -> Any:
    """`value` as the type that `annotation` gives it, within that type's bounds."""
    from pydantic import ValidationError  # Here, so that `glassrun --help` does not wait.

    adapter = _adapter(annotation)
    readings = [value]
    if isinstance(value, str):
        is_none = value.lower() in ("none", "null") and NoneAsWord not in typing.get_args(
            annotation
        )
        readings = [None, value] if is_none else [value, [value]]
        if re.fullmatch(r"\d+(\.\d+)?[eE]\d+", value):
            readings.append(float(value))
    errors = []
    for reading in readings:
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            errors.append(error.errors()[0]["msg"])
    reason = errors[readings.index(value)] if isinstance(value, str) else errors[0]
    if isinstance(value, list) and reason.startswith("Input is not a valid path"):
        reason = "it takes one path"
    shown = redacted(value, name)
    raise GlassrunError(f"The {what} {name!r} cannot be {shown!r}: {reason.lower()}.")


def construct(what: str, factory: type[T], values: Mapping[str, Any]) -> T:
    """Call `factory` with `values`, each checked against the annotation of its parameter."""
    parameters = inspect.signature(factory).parameters
    annotated = factory if dataclasses.is_dataclass(factory) else factory.__init__
    hints = typing.get_type_hints(annotated, include_extras=True)
    for name in values.keys() - parameters.keys():
        raise unknown_name(what, name, parameters)
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and name not in values and not variadic:
            raise GlassrunError(f"The {what} {name!r} is required.")
    return factory(
        **{name: checked(what, name, value, hints.get(name, Any)) for name, value in values.items()}
    )


def check_fields(settings: Any, what: str = "argument") -> None:
    """Check, and convert, the plain fields of a dataclass."""
    for name, hint in _plain_hints(settings.__class__).items():
        object.__setattr__(settings, name, checked(what, name, getattr(settings, name), hint))


def plain_fields(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that hold numbers, text, choices, or lists of those."""
    return {name: getattr(settings, name) for name in _plain_hints(settings.__class__)}


@functools.cache
def _plain_hints(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    return {name: hints[name] for name in names if _is_plain(hints[name])}


def alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation admits, without their bounds and marks."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [one for argument in arguments for one in alternatives(argument)]
    return [annotation]


def _is_plain(annotation: Any) -> bool:
    return all(
        all(map(_is_plain, typing.get_args(one)))
        if (origin := typing.get_origin(one)) in (tuple, list)
        else origin is typing.Literal or one in _PLAIN
        for one in alternatives(annotation)
    )


@functools.cache
def _adapter(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(annotation, config=None if dataclasses.is_dataclass(annotation) else config)
