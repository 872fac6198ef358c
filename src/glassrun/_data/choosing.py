"""Turns what datagen is given, names and options or problems themselves, into problems."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from glassrun._data.problem import Problem
from glassrun._data.several import problem_names, refuse_repeats
from glassrun._util import names
from glassrun._util.errors import GlassrunError, flags_as_options, unknown_name
from glassrun._util.settings import construct


def problem_classes(text: str) -> dict[str, type[Problem]]:
    """By the name that its data will have: `a,b`, or with names of one's own, `web=text`."""
    found = []
    for item in problem_names(text, lambda name: name in names.entries("problem")):
        name, equals, registered = item.rpartition("=")
        if equals and not name.isidentifier():
            raise GlassrunError(f"A problem cannot be named {name!r}. Use letters, digits and _.")
        problem = names.find("problem", registered)
        found.append((name or problem.name, problem))
    refuse_repeats([name for name, _ in found])
    return dict(found)


def chosen(given: Problem | str | Sequence[Problem], options: Mapping[str, Any]) -> list[Problem]:
    if isinstance(given, str):
        return constructed(problem_classes(given), options)
    if options:
        raise GlassrunError(f"Give {', '.join(options)} to the problem's own constructor.")
    problems = [given] if isinstance(given, Problem) else list(given)
    refuse_repeats([problem.name for problem in problems])
    return problems


def constructed(classes: Mapping[str, type[Problem]], options: Mapping[str, Any]) -> list[Problem]:
    """An option goes to each problem that takes it. One that maps their names goes by name."""
    accepted = {name: inspect.signature(one).parameters for name, one in classes.items()}
    known = {option for each in accepted.values() for option in each}
    for name in options.keys() - known:
        raise unknown_name("option", name, known)
    problems = []
    for name, problem_class in classes.items():
        own: dict[str, Any] = {}
        for key, value in options.items():
            if isinstance(value, Mapping) and len(classes) > 1 and value.keys() & classes.keys():
                for stranger in value.keys() - classes.keys():
                    raise unknown_name(f"problem in {key}:", stranger, classes)
                own |= {key: value[name]} if name in value else {}
            elif key in accepted[name]:
                own[key] = value
        with flags_as_options(accepted[name]):
            what = "option" if len(classes) == 1 else f"problem {name}'s option"
            problems.append(problem := construct(what, problem_class, own))
        if name != problem_class.name:
            problem.name = name
    return problems
