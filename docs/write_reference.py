"""Writes docs/reference/ from the code. With --check it only says whether that would change it."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

import typer

import glassrun
from glassrun._cli import commands
from glassrun._cli.app import app
from glassrun._cli.problem_flags import explained, own_field_notes
from glassrun._util import names

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by `make docs` from the code. Change the docstrings, not this file. -->"
MODULES = ("glassrun", "glassrun.debug", "glassrun.records", "glassrun.summary")


def about(thing):
    """Its docstring. Indented lines are code, as they are in Markdown."""
    text = (
        inspect.cleandoc(thing.__doc__ or "") if inspect.isclass(thing) else inspect.getdoc(thing)
    ) or ""
    if not text or text.startswith(f"{getattr(thing, '__name__', '')}("):  # `dataclass` made it up.
        return []
    summary, _, rest = text.partition("\n\n")
    with contextlib.suppress(SyntaxError):  # An example that stands alone has lost its indent.
        ast.parse(rest)
        rest = textwrap.indent(rest, "    ")
    return [summary, rest]


def cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def table(header, rows):
    lines = [header, ["---"] * len(header), *([cell(one) for one in row] for row in rows)]
    return ["\n".join(f"| {' | '.join(line)} |" for line in lines)] if rows else []


def call(name, function):
    def shown(parameter):
        default = parameter.default
        plain = default is parameter.empty or not (callable(default) or "<" in repr(default))
        return parameter.replace(annotation=parameter.empty, default=default if plain else ...)

    own = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    text = f"{name}{inspect.Signature(map(shown, own))}".replace("=Ellipsis", "=...")
    return textwrap.fill(text, 92, initial_indent="    ", subsequent_indent=" " * 8)


def members(name, cls):
    parent = next((one for one in cls.__mro__[1:] if one.__name__ in glassrun.__all__), object)
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("glassrun.")]
    own = [base for base in own if base not in parent.__mro__]
    public = {k: v for base in own for k, v in vars(base).items() if k[0] != "_"}
    notes = {k: v for base in own for k, v in own_field_notes(base).items() if k[0] != "_"}
    fields = getattr(cls, "__dataclass_fields__", ())
    methods = {}
    for member, value in ((k, v) for k, v in public.items() if not hasattr(parent, k)):
        if isinstance(value, property) or type(value).__name__ == "cached_property":
            notes[member] = " ".join(about(value))
        elif inspect.isroutine(getattr(cls, member)) and member not in fields:
            methods[member] = getattr(cls, member)
    base = parent.__name__
    parts = [f"It has the members of [`{base}`](#{base.lower()})."] * (parent is not object)
    parts += table(["Attribute", "Meaning"], [(f"`{k}`", note) for k, note in notes.items()])
    for member, method in methods.items():
        parts += [f"#### {name}.{member}", call(member, method), *about(method)]
    return parts


def python_page():
    parts = ["# Python reference"]
    for module in map(importlib.import_module, MODULES):
        parts.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            if not callable(thing := getattr(module, name)):
                continue
            is_class = inspect.isclass(thing)
            handed_out = thing in (glassrun.Step, glassrun.Update)
            built_in = is_class and issubclass(thing, BaseException | dict)
            parts += [f"### {name}", *([] if handed_out or built_in else [call(name, thing)])]
            parts += about(thing) + (members(name, thing) if is_class else [])
    return parts


def commands_page():
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")

    def section(name, command):
        rows = []
        for one in command.params:
            is_flag = one.opts[0].startswith("-")
            spellings = [*one.opts, *one.secondary_opts] if is_flag else [one.name.upper()]
            shown = "" if one.default in (None, False) else f"`{one.default}`"
            meaning = getattr(one, "help", None) or ""
            rows.append(
                (
                    ", ".join(f"`{s}`" for s in spellings),
                    "required" if one.required else shown,
                    meaning,
                )
            )
        yield from (f"## {name}", inspect.cleandoc(command.help or ""))
        yield from table(["Flag or argument", "Default", "Meaning"], rows)
        for child, one in sorted(getattr(command, "commands", {}).items()):
            yield from section(f"{name} {child}", one)

    spelling = "A flag may be written with underscores too, as in `--run_dir`."
    return ["# Command reference", spelling, *section("glassrun", typer.main.get_command(app))]


def recipes_page():
    def values(hparams, but):
        pairs = dataclasses.asdict(hparams).items()
        return {k: v for k, v in pairs if but is None or getattr(but, k, ...) != v}

    def listed(pairs):
        return ", ".join(
            f"`{k}={list(v) if isinstance(v, tuple) else v}`" for k, v in pairs.items()
        )

    parts = ["# Problems, models and hparams", "## Problems", "These are the flags of `datagen`."]
    for name, problem in sorted(names.entries("problem").items()):
        if problem.name == name:
            parts += [
                f"### {name}",
                textwrap.indent(explained(problem), "    ") or "It has no flags.",
            ]
    common = glassrun.HParams()
    parts += ["## Models", "Every model has these hparams:", listed(values(common, None))]
    for name, registered in sorted(names.entries("model").items()):
        recipe = registered.recipe_class
        usual = recipe.hparams_class()
        parts += [f"### {name}", *about(recipe), *about(recipe.hparams_class)]
        parts.append(f"Its own hparams and defaults: {listed(values(usual, common)) or 'none'}.")
        sets = sorted(names.entries("hparams set").items())
        rows = [(f"`{k}`", listed(values(one, usual))) for k, (of, one) in sets if of == name]
        parts += table(["Set", "Changes"], rows)
    return parts


def main(check):
    pages = {"python": python_page, "commands": commands_page, "recipes": recipes_page}
    for name, parts in pages.items():
        path, text = FOLDER / f"{name}.md", "\n\n".join([NOTICE, *filter(None, parts())]) + "\n"
        text = re.sub(r" +\n", "\n", text)
        if not check:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path} is out of date. Run: make docs")


if __name__ == "__main__":
    main(check="--check" in sys.argv)
