"""Tells which of a script's values have changed since its first step, and puts them back.

The rest is left to the script, which makes it again. So its data is not copied, and the user's
later edits take effect.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Container, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassrun._core.generators import is_generator, set_state, state_of
from glassrun._recording.fingerprints import digest_of
from glassrun._recording.state.frames import set_variable
from glassrun._recording.state.survey import NUMBERS, Path, Place, Survey, parts_of
from glassrun._torch.private import loops

Saved = tuple[str, Any]  # How it goes back, and its value. A new tensor's `how` is its device.
IN_PLACE, STATE, ITEMS, NEW = "in place", "state", "items", "new"
_ALWAYS = -1
_SMALL_BYTES, _MOST_COMPUTED_BYTES = 1 << 16, 16 << 20


class Baseline:
    """A mark of each value as it was after the first step, by its path's checksum."""

    def __init__(self, marks: Mapping[int, int] = {}) -> None:
        self.marks = dict(marks)
        self._lasting = weakref.WeakValueDictionary[int, Any]()

    def take(self, found: Survey) -> None:
        """A script that has resumed keeps the marks of its first attempt, where a replay begins."""
        if not self.marks:
            self.marks = dict.fromkeys(found.codes, 0)
            self.marks |= {place.code: mark_of(place.value) for place in found.places.values()}
        values = (place.value for place in found.places.values())
        self._lasting.update({id(one): one for one in values if _is_array(one)})

    def changed(self, found: Survey, besides: Container[int]) -> dict[Path, Any]:
        places = ((k, one) for k, one in found.places.items() if id(one.value) not in besides)
        return {path: place.value for path, place in places if self._has_changed(place)}

    def _has_changed(self, place: Place) -> bool:
        value = place.value
        if isinstance(value, Tensor) and value.grad_fn and value.nbytes > _MOST_COMPUTED_BYTES:
            return False  # An output, which the next step makes anew
        return (mark := mark_of(value)) == _ALWAYS or mark != self.marks.get(place.code)

    def saved(self, value: Any) -> Saved:
        """It may refer to the live tensor."""
        if _is_array(value):
            how = str(value.device) if isinstance(value, Tensor) else NEW
            return IN_PLACE if id(value) in self._lasting else how, value
        if isinstance(value, list | tuple | deque):
            return ITEMS, np.array(value)
        return (STATE, state_of(value)) if is_generator(value) else (NEW, value)

    def put(self, holder: Any, key: Any, present: Any, saved: Saved) -> Any:
        """Gives the holder, or a new one if it was a tuple."""
        how, value = saved
        if how == STATE:
            if is_generator(present):
                set_state(present, value)
        elif how == ITEMS and isinstance(present, list | deque):
            if list(present) != value.tolist():
                present.clear()
                present.extend(value.tolist())
        elif how == ITEMS:
            items = value.tolist()
            if not isinstance(present, tuple) or list(present) != items:
                return _set(holder, key, tuple(items) if isinstance(present, tuple) else items)
        elif not is_same(present, value):
            # Another tensor in that place may be a view of the data, which must stay as it is.
            is_own = how == IN_PLACE and id(present) in self._lasting
            if not (is_own and _overwrite(present, value)):
                return _set(holder, key, _new(how, value, present))
        return holder

    def restore(self, roots: Mapping[str, Any], values: Mapping[Path, Saved]) -> None:
        """A value whose holder this script has not made is passed over."""
        paths = Paths(roots)
        for path, saved in values.items():
            holder, key = paths.find(path[:-1]), path[-1]
            parts = paths.parts(holder)
            # One new entry without its fellows, such as text, would spoil a mapping.
            is_open = len(path) == 2 or not isinstance(holder, dict | list | tuple | deque)
            if holder is None or not (key in parts or (is_open and saved[0] != STATE)):
                continue
            made = self.put(holder, key, parts.get(key, ...), saved)
            while made is not holder:
                path = path[:-1]
                made = _set(holder := paths.find(path[:-1]), path[-1], made)
                paths.forget(holder)


class Paths:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots, self._parts = roots, dict[int, tuple[Any, Mapping[Any, Any]]]()

    def find(self, path: Path) -> Any:
        value = self._roots.get(path[0])
        for key in path[1:]:
            value = self.parts(value).get(key)
        return value

    def parts(self, holder: Any) -> Mapping[Any, Any]:
        if id(holder) not in self._parts:
            self._parts[id(holder)] = holder, parts_of(holder) or {}
        return self._parts[id(holder)][1]

    def forget(self, holder: Any) -> None:
        self._parts.pop(id(holder), None)


def mark_of(value: Any) -> int:
    if type(value) in NUMBERS or value is None:
        return zlib.crc32(repr(value).encode())
    if isinstance(value, Tensor):
        # A device is not waited for, and a change through `.data` is not counted.
        if not value.is_cpu and value.nbytes <= _SMALL_BYTES:
            return _ALWAYS
        return digest_of(value, loops.version_of(value) & 0xFFFFFFFF)
    if isinstance(value, np.ndarray | list | tuple | deque):
        return digest_of(np.asarray(value))
    return _ALWAYS


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a.detach(), b.to(a.device))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    return (type(a) in NUMBERS or a is None) and not _is_array(b) and bool(a == b)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _overwrite(present: Any, value: Any) -> bool:
    if isinstance(present, np.ndarray):
        if fits := present.shape == value.shape and present.flags.writeable:
            present[...] = value
    elif fits := present.shape == value.shape and 0 not in present.stride():
        with torch.inference_mode(present.is_inference()):
            present.detach().copy_(value)
    return bool(fits)


def _new(how: str, value: Any, present: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(getattr(present, "device", "cpu") if how == IN_PLACE else how, copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    is_alike = isinstance(present, np.floating if isinstance(value, float) else np.integer)
    return type(present)(value) if is_alike and value is not None else value


def _set(holder: Any, key: Any, value: Any) -> Any:
    if isinstance(holder, tuple):
        items = [*holder[:key], value, *holder[key + 1 :]]
        return type(holder)(*items) if hasattr(holder, "_fields") else tuple(items)
    if isinstance(holder, FrameType):
        set_variable(holder, key, value)
    elif isinstance(holder, dict | list | deque):
        holder[key] = value
    elif isinstance(holder, Tensor):
        holder.requires_grad = value
    elif hasattr(holder, "__dict__"):
        vars(holder)[key] = value
    return holder
