"""Reads and checks settings: text from the command line, and values from Python."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from glassrun._base.errors import GlassrunError, unknown_name

T = TypeVar("T")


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


def checked(what: str, name: str, value: Any, annotation: Any) -> Any:
    """`value` as the type that `annotation` gives it, within that type's bounds."""
    try:
        adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
    except TypeError:  # A class that pydantic does not know is taken as it is.
        return value
    readings = [value]
    if isinstance(value, str):
        readings = [None, value] if value.lower() in ("none", "null") else [value, [value]]
        if re.fullmatch(r"\d+(\.\d+)?[eE]\d+", value):
            readings.append(float(value))
    errors = []
    for reading in readings:
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            errors.append(error.errors()[0]["msg"])
    reason = errors[readings.index(value)] if isinstance(value, str) else errors[0]
    raise GlassrunError(f"The {what} {name!r} cannot be {value!r}: {reason.lower()}.")


def construct(what: str, factory: Callable[..., T], values: Mapping[str, Any]) -> T:
    """Call `factory` with `values`, each checked against the annotation of its parameter."""
    parameters = inspect.signature(factory).parameters
    hints = typing.get_type_hints(factory, include_extras=True)
    if isinstance(factory, type):
        hints |= typing.get_type_hints(factory.__init__, include_extras=True)
    for name in values.keys() - parameters.keys():
        raise unknown_name(what, name, parameters)
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and name not in values and not variadic:
            raise GlassrunError(f"The {what} {name!r} is required.")
    return factory(
        **{name: checked(what, name, value, hints.get(name, Any)) for name, value in values.items()}
    )
