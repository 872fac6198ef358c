"""The table of registered problems, models and hparams sets, and loading the code that fills it.

It knows nothing of what it holds, so that a run or datagen can look a name up.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from glassrun._util.errors import GlassrunError, in_command, unknown_name, warn

ENTRY_POINTS = "glassrun.recipes"
SHIPPED_FOLDER = "_recipes"
_SHIPPED = f"glassrun.{SHIPPED_FOLDER}"

shipped: dict[str, dict[str, Any]] = {"problem": {}, "model": {}, "hparams set": {}}
users: dict[str, dict[str, Any]] = {what: {} for what in shipped}


def add(what: str, name: str, entry: Any) -> None:
    """Users' names win, so that a name which a later release ships breaks no program."""
    (shipped if _importing_shipped() else users)[what][name] = entry


def _importing_shipped() -> bool:
    """Whether the module whose body is running, however deep the call, is one of glassrun's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(f"{_SHIPPED}.")


def entries(what: str) -> dict[str, Any]:
    _load_shipped()
    _load_light()
    return dict(sorted((shipped[what] | users[what]).items()))


def find(what: str, name: str) -> Any:
    _load_light()
    known = shipped[what] | users[what] if name in shipped[what] else entries(what)
    if name not in known:
        error = unknown_name(what, name, known)
        loading = "load its file with --import" if in_command.get() else "import its module first"
        raise GlassrunError(f"{error} If it is your own, {loading}.")
    if name in shipped[what] and name in users[what]:
        warn(f"Your {what} {name!r} is used in place of the one that glassrun ships.")
    return known[name]


@functools.cache
def _load_shipped() -> None:
    package = importlib.import_module(_SHIPPED)
    for module in pkgutil.walk_packages(package.__path__, f"{_SHIPPED}."):
        importlib.import_module(module.name)


@functools.cache
def _load_light() -> None:
    """Users' plugins, and the problems of their own files, which can be made without PyTorch."""
    importlib.import_module(f"{_SHIPPED}.own_data")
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
