"""The arguments of a problem's constructor as flags."""

import ast
import inspect
import itertools
import textwrap
import typing
from collections.abc import Collection, Mapping
from typing import Any

import typer

from glassrun._util.errors import GlassrunError, unknown_name

TAKES_FURTHER_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def further_flags(arguments: list[str], advice: str) -> dict[str, Any]:
    """`--a 1 --b=2 --b 3 --c` as `{"a": "1", "b": ["2", "3"], "c": True}`."""
    values: dict[str, list[Any]] = {}
    name = None
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument[2:].partition("=")
            name = flag.replace("-", "_")
            values.setdefault(name, []).extend([value] if equals else [])
        elif name is None:
            raise GlassrunError(f"Unexpected {argument!r}. {advice}")
        else:
            values[name].append(argument)
    return {k: found if len(found) > 1 else (*found, True)[0] for k, found in values.items()}


def by_problem(name: str, given: Any, problems: Collection[str]) -> Any:
    """`--source web=a.txt --source code=b.txt` as `{"web": "a.txt", "code": "b.txt"}`."""
    values = [str(one).partition("=") for one in (given if isinstance(given, list) else [given])]
    if not any(equals and problem in problems for problem, equals, _ in values):
        return given
    found: dict[str, list[str]] = {}
    for problem, equals, value in values:
        if not equals:
            raise GlassrunError(f"Say which problem {flag_of(name)} {problem} is for: NAME=VALUE.")
        found.setdefault(problem, []).append(value)
    return {problem: own if own[1:] else own[0] for problem, own in found.items()}


def refuse_unknown(options: Mapping[str, Any], problem: Any, context: typer.Context) -> None:
    own_flags = [one.opts[0] for one in context.command.params if one.opts[0].startswith("--")]
    accepted = inspect.signature(problem).parameters
    for name in options.keys() - accepted.keys():
        flags = {*map(flag_of, accepted), *own_flags} - {flag_of(name)}
        raise unknown_name(f"flag for the problem {problem.name!r}:", flag_of(name), flags)


def explained(problem: type) -> str:
    """The problem's docstring, and each flag with the string below its field."""
    notes = field_notes(problem)
    lines = [about, ""] if (about := docstring_of(problem)) else []
    for name, parameter in inspect.signature(problem).parameters.items():
        default, note = parameter.default, notes.get(name, "")
        if default is parameter.empty:
            note += " Required."
        elif default is not False and default not in (None, ()):
            note += f" Default: {default}."
        lines.append(f"  {flag_of(name)} {'|'.join(_choices(parameter.annotation))}".rstrip())
        lines += textwrap.wrap(note.strip(), 80, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def docstring_of(cls: type) -> str:
    """A dataclass without a docstring makes one up, which does not count."""
    text = inspect.cleandoc(cls.__doc__ or "")
    return "" if text.startswith(f"{cls.__name__}(") else text


def _choices(annotation: Any) -> list[str]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return [*map(str, arguments)]
    choices = [choice for one in arguments for choice in _choices(one)]
    return ["TEXT", *choices] if choices and str in arguments else choices


def field_notes(cls: type) -> dict[str, str]:
    """The string below each field, in this class or in one that it derives from."""
    return {k: v for base in reversed(cls.__mro__) for k, v in own_field_notes(base).items()}


def own_field_notes(cls: type) -> dict[str, str]:
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError):  # It has no source file.
        return {}
    return {
        ast.unparse(field.target): " ".join(str(below.value.value).split())
        for field, below in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
        if isinstance(below.value, ast.Constant)
    }
