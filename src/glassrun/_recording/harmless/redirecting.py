"""Puts stand-ins in the place of functions that take paths, and lets glassrun past them."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from glassrun._util.patching import Patches

Around = Callable[..., Any]

wants_real_files: ContextVar[bool] = ContextVar("wants_real_files", default=False)


@contextmanager
def real_files() -> Iterator[None]:
    """Within it, this thread reads and writes the files that are really there."""
    token = wants_real_files.set(True)
    try:
        yield
    finally:
        wants_real_files.reset(token)


class Redirects:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="glassrun-files", daemon=True)

    def keep_a_free_thread(self) -> None:
        """Landlock binds a thread for good, so glassrun's own writes go to one begun before it."""
        self._thread.start()

    def add(self, owner: Any, name: str, around: Around, *, writes: bool) -> tuple[Any, Any]:
        """Send calls to `around(original, ...)`. Gives the original and its stand-in."""
        original = getattr(owner, name)

        def call(*arguments: Any, **options: Any) -> Any:
            if not wants_real_files.get():
                return around(original, *arguments, **options)
            if writes and self._thread.is_alive() and threading.current_thread() != self._thread:
                result: Future[Any] = Future()
                self._calls.put((functools.partial(original, *arguments, **options), result))
                return result.result()
            return original(*arguments, **options)

        stand_in: Any
        if isinstance(original, type):
            stand_in = _class_like(original, call)
        elif isinstance(owner, type):
            is_static = isinstance(vars(owner).get(name), staticmethod | type(os.getpid))
            functools.update_wrapper(call, original)
            stand_in = staticmethod(call) if is_static else call
        else:
            stand_in = _Function(original, call, f"{owner.__name__}:{name}")
        self._patches.replace(owner, name, stand_in)
        return original, stand_in

    def rebind(self, pairs: Iterable[tuple[Any, Any]], owners: Iterable[Any]) -> None:
        """Reach the modules that imported an original by name before it was replaced."""
        stand_ins = {id(original): stand_in for original, stand_in in pairs}
        for owner in owners:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if id(value) in stand_ins:
                    self._patches.replace(owner, name, stand_ins[id(value)])

    def _serve(self) -> None:
        wants_real_files.set(True)
        while True:
            call, result = self._calls.get()
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)
            del call, result


class _Function:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, original: Any, call: Around, address: str) -> None:
        functools.update_wrapper(self, original)
        self._call, self._address = call, address

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self._address,)


def _class_like(original: type, call: Around) -> type:
    """A native class cannot be changed, and its stand-in must still serve `isinstance`."""

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return (call if cls is stand_in else super().__call__)(*arguments, **options)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if cls is stand_in else cls in type(value).__mro__

    can_be_a_base = original.__flags__ & (1 << 10)
    bases = (original,) if can_be_a_base else ()
    stand_in: type = Meta(original.__name__, bases, {"__module__": original.__module__})
    return stand_in
