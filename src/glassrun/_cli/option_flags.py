"""The fields of `TrainOptions` as flags."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from glassrun._cli.app import F
from glassrun._cli.problem_flags import field_notes
from glassrun._experiments.options import TrainOptions
from glassrun._util.settings import Flag, alternatives

_FIELDS = {field.name: field for field in dataclasses.fields(TrainOptions)}
_NOTES = field_notes(TrainOptions)


def option_flags(*names: str, **defaults: Any) -> Callable[[F], F]:
    """Give a command that takes `**options` a flag for each of these fields, or for all."""

    def decorate(command: F) -> F:
        *own, _ = inspect.signature(command).parameters.values()
        flags = [_parameter(_FIELDS[name], defaults.get(name)) for name in names or _FIELDS]
        vars(command)["__signature__"] = inspect.Signature([*own, *flags])
        return command

    return decorate


def _parameter(field: dataclasses.Field[Any], default: Any) -> inspect.Parameter:
    """A flag that is left out is None, so that a resumed run keeps its own value."""
    flag = next((one for one in typing.get_args(field.type) if isinstance(one, Flag)), Flag())
    kinds = set(alternatives(field.type)) - {type(None)}
    kind: Any = kinds.pop() if kinds in ({bool}, {int}, {float}, {list[str]}) else str
    kind = Path if any("PathLike" in str(one) for one in kinds) else kind
    note, usual = _NOTES[field.name], field.default
    if usual:
        shown = f"{usual.total_seconds() / 60:g}m" if isinstance(usual, timedelta) else usual
        note += f" Default: {shown}."
    option = typer.Option(*flag.spellings, help=note, rich_help_panel=flag.panel)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
