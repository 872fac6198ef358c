"""Tells whether finished data still matches its problem's definition and source files."""

import dataclasses
import functools
import hashlib
import inspect
import os
import sys
import zoneinfo
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from glassrun._data.added import unused_additions
from glassrun._data.problem import Problem
from glassrun._data.splits import OwnData
from glassrun._util.files import local_path


@dataclasses.dataclass
class Reads:
    opened: set[Path] = dataclasses.field(default_factory=set)
    listed: set[Path] = dataclasses.field(default_factory=set)

    def sources(self) -> set[str]:
        """The files. Where their folder was listed, also `folder/*.suffix`, for more like them."""
        files = set(filter(Path.is_file, self.opened))
        alike = {file.parent / f"*{file.suffix}" for file in files if file.parent in self.listed}
        return set(map(str, files | alike))


_watchers: list[Reads] = []


def definition_digest(problem: Problem, *, of_format_2: bool = False) -> str:
    """Changes with the problem's options, and with the code and constants of a user's class."""
    classes = [cls for cls in type(problem).__mro__ if cls not in (object, Problem)]
    # Upgrading glassrun must not remake data, so the code of its own problems is left out.
    own_code = [vars(cls) for cls in classes if not cls.__module__.startswith("glassrun.")]
    options = _options(problem)
    if of_format_2 and isinstance(problem, OwnData):
        options["eval_fraction"] = problem.eval_fraction or 0.2  # Its default then
    parts = _describe([options, own_code], seen=set())
    return hashlib.sha256("\0".join(parts).encode(errors="replace")).hexdigest()


def named_paths(problem: Problem) -> set[str]:
    """The sources that a problem's options name. `tmp_dir` is shared, so it is not one."""
    options = _options(problem)
    options.pop("tmp_dir", None)
    values = (v for one in options.values() for v in (one if type(one) in (list, tuple) else [one]))
    return {str(local_path(value).absolute()) for value in values if isinstance(value, os.PathLike)}


def sources_digest(paths: Iterable[str], data_dir: Path) -> str:
    """Changes when a file among or under `paths` is added, removed or written."""
    digest = hashlib.sha256()
    for top in map(Path, sorted(paths)):
        paths_below = top.rglob("*") if top.is_dir() else [top]
        if top.name.startswith("*"):
            top, paths_below = top.parent, top.parent.glob(top.name)
        for path in sorted(paths_below):
            hidden = any(part.startswith(".") for part in path.relative_to(top).parts)
            generated = top != path and data_dir != top and path.is_relative_to(data_dir)
            if path.is_file() and not hidden and not generated:
                status = path.stat()
                digest.update(os.fsencode(f"{path}/{status.st_size}/{status.st_mtime_ns}"))
    return digest.hexdigest()


@contextmanager
def watch_reads() -> Iterator[Reads]:
    """Collect the files that Python opens to read, so that a problem need not list its sources."""
    _install_audit_hook()
    _watchers.append(Reads())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


@functools.cache
def _install_audit_hook() -> None:
    not_data = (sys.prefix, sys.base_prefix, "/proc/", "/sys/", "/dev/", "/etc/", *zoneinfo.TZPATH)

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watchers or event not in ("open", "os.listdir", "os.scandir"):
            return
        name = "." if arguments[0] is None else arguments[0]
        if not isinstance(name, str | os.PathLike):
            return
        path = Path(name).absolute()
        if event != "open":
            # An import lists the script's folder too, in search of code.
            if "importlib" not in sys._getframe(1).f_globals.get("__name__", ""):
                _watchers[-1].listed.add(path)
        elif not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            # A lock's lease is read by a thread that renews it.
            is_other = path.suffix in (".py", ".pyc", ".lease") or str(path).startswith(not_data)
            _watchers[-1].opened.update(() if is_other else [path])

    sys.addaudithook(on_event)


def _options(problem: Problem) -> dict[str, Any]:
    """The constructor's arguments where they can be told from what `prepare` worked out."""
    attributes = dict(vars(problem))
    if dataclasses.is_dataclass(problem):
        names = [field.name for field in dataclasses.fields(problem) if field.init]
        unused = unused_additions(problem)
        return {name: attributes.get(name) for name in names if name not in unused}
    return attributes


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """Text that changes with `value`, and not from one process to the next."""
    if isinstance(value, str | bytes | int | float | type(None) | os.PathLike | range | np.generic):
        yield repr(value)
        return
    if id(value) in seen:  # It refers to itself.
        return
    seen = seen | {id(value)}
    if isinstance(value, property | staticmethod | classmethod):
        yield from _describe(value.fget if isinstance(value, property) else value.__func__, seen)
    elif isinstance(value, FunctionType):
        yield from _describe_function(value, seen)
    elif isinstance(value, CodeType):
        yield from _describe([value.co_code, value.co_consts, value.co_names], seen)
    elif isinstance(value, Mapping):
        named = [item for item in value.items() if not str(item[0]).startswith("__")]
        yield from _describe(named, seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, set | frozenset):
        yield from sorted("".join(_describe(item, seen)) for item in value)
    elif isinstance(value, type) or inspect.ismodule(value):
        yield value.__name__
    elif dataclasses.is_dataclass(value):
        yield from _describe([type(value), vars(value)], seen)
    elif hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        yield f"{array.shape}{array.dtype}{hashlib.sha256(content).hexdigest()}"
    else:
        yield type(value).__qualname__


def _describe_function(function: FunctionType, seen: set[int]) -> Iterator[str]:
    """Its code, and what it uses from around it: helpers of its module, and values."""
    yield from _describe([function.__code__, function.__defaults__], seen)
    used = inspect.getclosurevars(function)
    for name, value in sorted({**used.globals, **used.nonlocals}.items()):
        if not isinstance(value, FunctionType) or value.__module__ == function.__module__:
            yield from _describe((name, value), seen)
