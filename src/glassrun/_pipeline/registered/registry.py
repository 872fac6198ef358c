"""Problems, models and hparams sets by name."""

import functools
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from glassrun._base.errors import GlassrunError, unknown_name, warn
from glassrun._data.problem import Problem
from glassrun._pipeline.registered.hparams import HParams
from glassrun._pipeline.registered.recipe import Recipe

ENTRY_POINTS = "glassrun.recipes"
_SHIPPED = "glassrun._recipes"

P = TypeVar("P", bound=type[Problem])
R = TypeVar("R", bound=type[Recipe])
_shipped: dict[str, dict[str, Any]] = {"problem": {}, "model": {}, "hparams set": {}}
_users: dict[str, dict[str, Any]] = {what: {} for what in _shipped}


def register_problem(name: str, *aliases: str) -> Callable[[P], P]:
    """Name a Problem class for `--problem`. Its data is stored under `name`."""

    def register(problem: P) -> P:
        problem.name = name
        for one in (name, *aliases):
            _add("problem", one, problem)
        return problem

    return register


def register_model(name: str) -> Callable[[R], R]:
    """Name a Recipe class for `--model`."""

    def register(recipe: R) -> R:
        if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
            raise GlassrunError(f"The model {name!r} must be a class derived from glassrun.Recipe.")
        _add("model", name, recipe)
        return recipe

    return register


def register_hparams(name: str, model: str, hparams: HParams) -> None:
    """Name a model's settings for `--hparams-set`."""
    _add("hparams set", name, (model, hparams))


def _add(what: str, name: str, entry: Any) -> None:
    """Users' names win, so that a name which a later release ships breaks no program."""
    registering = sys._getframe(2).f_globals.get("__name__", "")
    (_shipped if registering.startswith(_SHIPPED) else _users)[what][name] = entry


def entries(what: str) -> dict[str, Any]:
    _load_installed()
    return dict(sorted((_shipped[what] | _users[what]).items()))


def _find(what: str, name: str) -> Any:
    if name not in (known := entries(what)):
        error = unknown_name(what, name, known)
        raise GlassrunError(f"{error} If it is your own, load its file with --import.")
    if name in _shipped[what] and name in _users[what]:
        warn(f"Your {what} {name!r} is used in place of the one that glassrun ships.")
    return known[name]


def problem(name: str) -> type[Problem]:
    found: type[Problem] = _find("problem", name)
    return found


def model(name: str) -> type[Recipe]:
    found: type[Recipe] = _find("model", name)
    return found


def hparams_set(name: str) -> tuple[str, HParams]:
    found: tuple[str, HParams] = _find("hparams set", name)
    return found


@functools.cache
def _load_installed() -> None:
    shipped = importlib.import_module(_SHIPPED)
    for module in pkgutil.walk_packages(shipped.__path__, f"{_SHIPPED}."):
        importlib.import_module(module.name)
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        entry_point.load()


def import_user_code(targets: Iterable[str]) -> None:
    """Import files, package folders, folders of files, or installed modules."""
    for target in targets:
        path = Path(target).absolute()
        if path.is_file() or (path / "__init__.py").is_file():
            _import_path(path)
        elif path.is_dir():
            for file in sorted(path.glob("*.py")):
                _import_path(file)
        elif target.endswith(".py") or not all(map(str.isidentifier, target.split("."))):
            raise GlassrunError(f"Cannot import {target}: there is no such file or folder.")
        elif importlib.util.find_spec(target.partition(".")[0]) is None:
            raise GlassrunError(f"Cannot import {target}: it is no file, folder or module.")
        else:
            importlib.import_module(target)


def _import_path(path: Path) -> None:
    file = path / "__init__.py" if path.is_dir() else path
    name = path.stem
    # A file called, say, copy.py must not stand in for the module of that name.
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise GlassrunError(f"Cannot import {path}: it is not a Python file.")
    sys.path.append(str(path.parent))  # So that it finds its neighbours.
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
