"""The description of one feature: what it is in memory, and so how it is stored."""

import base64
import math
import operator
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from glassrun._util.errors import GlassrunError, unknown_name
from glassrun.records._column import BYTES, FLOAT, INT64, Array

_ENCODINGS = ("raw", "image", "sequence")
_TEXT = {"bytes": bytes, "string": str}
_NUMBERS = ["bool", "float16", "float32", "float64"]
_NUMBERS += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@dataclass(frozen=True)
class Feature:
    """One named value of an example.

        Feature("int64")                       a number
        Feature("int32", (None,))              a list of any length
        Feature("uint8", (32, 32, 3))          an array, stored as raw bytes
        Feature("uint8", (64, 64, 3), encoding="image")      a JPEG or PNG, fitted to that shape
        Feature("float32", (None, 80), encoding="sequence")  a SequenceExample's feature list

    `dtype` is a NumPy name, "bytes" or "string". `default` stands in where a record lacks the
    feature. `encoding="raw"` stores any array as its little-endian bytes. An image of other
    proportions is cropped about its centre, or with `crop=False` is stretched.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    _: KW_ONLY
    default: Any = field(default=None, hash=False)
    encoding: Literal["raw", "image", "sequence"] | None = None
    crop: bool = True

    def __post_init__(self) -> None:
        dtype = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        dtype = {"str": "string"}.get(dtype, dtype)
        if dtype not in _TEXT and dtype not in _NUMBERS:
            raise unknown_name("dtype", dtype, [*_TEXT, *_NUMBERS])
        if self.encoding is not None and self.encoding not in _ENCODINGS:
            raise unknown_name("encoding", self.encoding, _ENCODINGS)
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", self._checked_shape())
        if self.default is not None:
            try:
                default = self._convert(self.default)
                if not self._variable and default.ndim == 0:
                    np.broadcast_to(default, self.shape)  # type: ignore[arg-type]
                else:
                    self._conform(default)
            except GlassrunError as error:
                raise GlassrunError(f"The default of a feature {error}") from None
            object.__setattr__(self, "default", default.tolist())

    def _checked_shape(self) -> tuple[int | None, ...]:
        try:
            shape = tuple(None if size is None else operator.index(size) for size in self.shape)
        except TypeError:
            shape = (-1,)
        if any(size is not None and size < 0 for size in shape):
            raise GlassrunError(
                f"A shape is a tuple of sizes, such as (3,), or (None,) for any length. "
                f"Found {self.shape!r}."
            )
        if self.encoding == "image":
            if self.dtype != "uint8" or len(shape) != 3 or shape[2] not in (1, 3, 4):
                raise GlassrunError(
                    'An image is "uint8" of shape (height, width, 1, 3 or 4), with None for a '
                    f"size that varies. Found {self.dtype!r} of shape {shape}."
                )
        elif self.encoding == "sequence" and not shape:
            raise GlassrunError("A sequence needs a first axis for its steps, as in (None,).")
        elif self.encoding == "raw" and self.dtype in _TEXT:
            raise GlassrunError(f'encoding="raw" is for numbers, and {self.dtype!r} is none.')
        elif None in shape[1:] and (shape != (None, None) or self.encoding == "raw"):
            raise GlassrunError(
                f"Only the first axis may vary, or both axes of a sequence. Found shape {shape}. "
                "Store the values flat, and their sizes as another feature."
            )
        return shape

    @cached_property
    def _numpy(self) -> np.dtype[Any]:
        return np.dtype(object if self.dtype in _TEXT else self.dtype)

    @cached_property
    def _kind(self) -> int:
        """The kind of list that holds such values."""
        return {"O": BYTES, "f": FLOAT}.get(self._numpy.kind, INT64)

    @cached_property
    def _raw(self) -> bool:
        """Whether it is written as raw bytes: a list would be larger, or would lose bits."""
        if self.dtype == "uint8" and self.shape:
            return True
        return self.encoding == "raw" or self.dtype in ("float16", "float64", "uint64")

    @cached_property
    def _variable(self) -> bool:
        return None in self.shape

    @cached_property
    def _size(self) -> int:
        """The values along all fixed axes."""
        return math.prod(size for size in self.shape if size is not None)

    def _convert(self, value: Any) -> Array:
        """`value` in this dtype, refusing what would change it by more than rounding."""
        if self.dtype in _TEXT:
            return self._convert_text(np.array(value, object))
        try:
            array = np.asarray(value)
        except ValueError:
            raise GlassrunError(f"should be {self.dtype}, but its rows differ in length.") from None
        if array.dtype == self._numpy:
            return array
        if array.dtype.kind not in "biuf":
            raise GlassrunError(f"should be {self.dtype}, but is {value!r:.60}.")
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(self._numpy)
        if self._kind == FLOAT:
            changed = np.isinf(converted) & np.isfinite(array)
        else:
            changed = converted != array
        if changed.any():
            raise GlassrunError(f"holds {array[changed][0]}, which {self.dtype} cannot hold.")
        return converted

    def _convert_text(self, array: Array) -> Array:
        items = array.reshape(-1)
        for position, item in enumerate(items):
            if not isinstance(item, str | bytes):
                raise GlassrunError(f"should be {self.dtype}, but holds {item!r:.60}.")
            try:
                encoded = item.encode() if isinstance(item, str) else bytes(item)
                items[position] = encoded.decode() if self.dtype == "string" else encoded
            except UnicodeError:
                raise GlassrunError(f"holds {item!r:.60}, which is not UTF-8 text.") from None
        return items.reshape(array.shape)

    def _conform(self, array: Array) -> Array:
        if array.shape == self.shape:
            return array
        if array.size == 0 and self._variable:
            return array.reshape([size or 0 for size in self.shape])
        if array.ndim != len(self.shape) or any(
            size not in (None, found) for size, found in zip(self.shape, array.shape, strict=True)
        ):
            raise GlassrunError(f"should have shape {self.shape}, but has {array.shape}.")
        return array


def feature_to_json(feature: Feature) -> dict[str, Any]:
    default = feature.default
    if feature.dtype == "bytes" and default is not None:
        default = _map_nested(lambda value: base64.b64encode(value).decode(), default)
    optional = {
        "default": default,
        "encoding": feature.encoding,
        "crop": None if feature.crop else False,
    }
    given = {key: value for key, value in optional.items() if value is not None}
    return {"dtype": feature.dtype, "shape": list(feature.shape), **given}


def feature_from_json(value: dict[str, Any]) -> Feature:
    if value["dtype"] == "bytes" and value.get("default") is not None:
        value = value | {"default": _map_nested(base64.b64decode, value["default"])}
    return Feature(**value)


def _map_nested(function: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_map_nested(function, item) for item in value]
    return function(value)
