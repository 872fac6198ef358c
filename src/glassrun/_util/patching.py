"""Stands between a script and the libraries that it calls, without importing them first."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Patches(ExitStack):
    """Closing it puts everything back."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Calls of a function or a method go to `around(original, *arguments, **options)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return around(original, *arguments, **options)

        self.replace(owner, name, wrapper)

    def after_import(self, name: str, action: Callable[[ModuleType], object]) -> None:
        """Act once the module has loaded, which may be now, or never."""
        if name in sys.modules:
            action(sys.modules[name])
            return
        sys.meta_path.insert(0, finder := _ImportWatch(name, action))
        self.callback(sys.meta_path.remove, finder)


class _ImportWatch:
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action, self._is_looking = name, action, False

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            self._action(module)

        vars(loader)["exec_module"] = execute_and_act
        return spec
