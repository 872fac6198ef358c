"""From a parsed column to the array that a Feature describes."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from glassrun._util.errors import GlassrunError
from glassrun.records._column import (
    BYTES,
    KIND_NAMES,
    Array,
    Column,
    Ints,
    byte_strings,
    cell_rows,
    starts_of,
)
from glassrun.records._feature import Feature
from glassrun.records._images import decode_images
from glassrun.records._kernel import kernel

_NONE = np.empty(0, np.int64)
ABSENT = Column(_NONE, None, _NONE, _NONE, -1, -1, (_NONE.view(np.uint8), _NONE, _NONE, _NONE))
MAX_BATCH_BYTES = 8 << 30


class MismatchError(Exception):
    """The record at row `args[0]` does not fit its feature, for the reason `args[1]`."""


class Decoded(NamedTuple):
    values: Array  # [rows, ...], padded with zeros
    lengths: Ints | None = None  # [rows], if the first axis varies
    widths: Ints | None = None  # if the second does: [rows] of images, [rows, steps] of sequences

    def rows(self) -> list[Any]:
        """Each row without its padding. Text comes as lists, which torch can collate."""
        rows = self.values.tolist() if self.values.dtype == object else list(self.values)
        if self.lengths is not None:
            rows = [row[:length] for row, length in zip(rows, self.lengths.tolist(), strict=True)]
        if self.widths is None:
            return rows
        if self.widths.ndim == 1:
            return [row[:, :width] for row, width in zip(rows, self.widths, strict=True)]
        return [
            [step[:width] for step, width in zip(row, widths, strict=False)]
            for row, widths in zip(rows, self.widths, strict=True)
        ]


def decode(column: Column, feature: Feature, rows: int) -> Decoded:
    if (
        column.kind == feature._kind != BYTES
        and column.width == feature._size
        and len(column.rows) == rows
        and column.steps is None
        and not feature._variable
        and feature.encoding is None
    ):
        return Decoded(_cast(column, feature).reshape(rows, *feature.shape))
    if feature.encoding == "image":
        return _images(column, feature, rows)
    values, counts = _values(column, feature)
    if feature.shape == (None, None):
        return _ragged(column, values, counts, feature, rows)
    if column.steps is not None:
        step = feature._size if feature._variable else feature._size // (feature.shape or (1,))[0]  # type: ignore[operator]
        _require(counts == step, column, counts, f"has a step of {{}} values, and not {step}.")
        counts = column.steps * step
        column = column._replace(steps=None)
    if not feature._variable:
        wanted = f"has {{}} values, but shape {feature.shape} needs {feature._size}."
        _require(counts == feature._size, column, counts, f"{wanted} Use (None,) if it varies.")
    elif feature._size != 1:
        fits = counts % max(feature._size, 1) == 0
        _require(fits, column, counts, f"has {{}} values, which do not fill {feature.shape}.")
    if len(counts) < rows:
        values, counts = _with_defaults(column, values, counts, feature, rows)
    if not feature._variable:
        return Decoded(values.reshape(rows, *feature.shape))
    padded, size = _pad(values, counts, feature), max(feature._size, 1)
    shape: Any = (rows, padded.shape[1] // size, *feature.shape[1:])
    return Decoded(padded.reshape(shape), counts // size)


def _require(holds: Array, column: Column, found: Any, cause: str) -> None:
    """`holds` and `found` have an entry for each cell."""
    if not holds.all():
        cell = holds.argmin()
        raise MismatchError(cell_rows(column)[cell], cause.format(found[cell]))


def _row_of_value(column: Column, position: Any) -> Any:
    return cell_rows(column)[column.counts.cumsum().searchsorted(position, "right")]


def _values(column: Column, feature: Feature) -> tuple[Array, Ints]:
    """All values in the feature's dtype, and how many each cell has."""
    kind = feature._kind
    # Bytes are taken for numbers only where a text feature could hardly pass by accident.
    may_be_raw = feature._raw or (feature._size > 1 and not feature._variable)
    if feature.encoding in ("raw", "image") or (may_be_raw and len(column.values[BYTES])):
        kind = BYTES
    if column.kind != kind:
        wrong = (column.kinds != kind) & (column.counts > 0)
        if wrong.any():
            found = KIND_NAMES[column.kinds[wrong.argmax()]]
            hint = ', or encoding="raw" if they are an array\'s' if found == "bytes" else ""
            cause = (
                f"is stored as {found}, but was declared {feature.dtype}. Declare {found}{hint}."
            )
            raise MismatchError(cell_rows(column)[wrong.argmax()], cause)
    if kind != BYTES:
        return _cast(column, feature), column.counts
    if feature._kind == BYTES or feature.encoding == "image":
        return _texts(column, feature), column.counts
    sizes = column.values[BYTES]
    if column.width != 1:
        sizes = np.diff(starts_of(sizes)[starts_of(column.counts)])
    if (item := feature._numpy.itemsize) > 1:
        cause = f"is stored as {{}} bytes, which are no whole number of {feature.dtype}."
        _require(sizes % item == 0, column, sizes, cause)
    return column.values[0].view(feature._numpy), sizes // item


def _cast(column: Column, feature: Feature) -> Array:
    stored = column.values[feature._kind]
    if stored.dtype == feature._numpy:
        return stored
    values = stored.astype(feature._numpy)
    if stored.dtype.kind == "i" and (changed := values != stored).any():
        cause = f"holds {stored[changed.argmax()]}, which {feature.dtype} cannot hold. Use int64."
        raise MismatchError(_row_of_value(column, changed.argmax()), cause)
    return values


def _texts(column: Column, feature: Feature) -> Array:
    texts: list[Any] = byte_strings(column)
    if feature.dtype == "string":
        try:
            texts = [*map(bytes.decode, texts)]
        except UnicodeDecodeError as error:
            cause = f'holds {error.object!r:.40}, which is not UTF-8 text. Declare it "bytes".'
            raise MismatchError(_row_of_value(column, texts.index(error.object)), cause) from None
    return np.fromiter(texts, object, len(texts))


def _missing(column: Column, rows: int) -> MismatchError:
    row = np.setdiff1d(np.arange(rows), column.rows)[0]
    return MismatchError(row, "is missing. Check its name, or give it a default.")


def _with_defaults(
    column: Column, values: Array, counts: Ints, feature: Feature, rows: int
) -> tuple[Array, Ints]:
    """Fill in the rows that lack the feature. A variable one with no default is empty there."""
    if feature.default is None and not feature._variable:
        raise _missing(column, rows)
    default = np.array([] if feature.default is None else feature.default, feature._numpy)
    if not feature._variable:
        default = np.broadcast_to(default, feature.shape)  # type: ignore[arg-type]
    all_counts, present = np.full(rows, default.size, np.int64), np.zeros(rows, bool)
    all_counts[column.rows], present[column.rows] = counts, True
    stored = present.repeat(all_counts)
    filled = np.empty(len(stored), feature._numpy)
    filled[stored], filled[~stored] = values, np.tile(default.ravel(), rows - len(counts))
    return filled, all_counts


def _pad(values: Array, counts: Ints, feature: Feature) -> Array:
    width = int(counts.max(initial=0))
    if len(counts) * width * values.itemsize > MAX_BATCH_BYTES:
        raise MismatchError(
            -1, f"would pad to more than {MAX_BATCH_BYTES:,} bytes. Read fewer records at once."
        )
    if feature._kind != BYTES:
        return kernel.pad(values, counts, width)
    padded = np.full((len(counts), width), "" if feature.dtype == "string" else b"", object)
    padded[np.arange(width) < counts[:, None]] = values
    return padded


def _ragged(column: Column, values: Array, counts: Ints, feature: Feature, rows: int) -> Decoded:
    lengths = np.zeros(rows, np.int64)
    lengths[column.rows] = 1 if column.steps is None else column.steps
    widths = _pad(counts, lengths, Feature("int64"))
    padded = _pad(values, widths.ravel(), feature)
    return Decoded(padded.reshape(*widths.shape, padded.shape[1]), lengths, widths)


def _images(column: Column, feature: Feature, rows: int) -> Decoded:
    encoded, counts = _values(column, feature)
    _require(counts == 1, column, counts, "has {} values, and an image is one.")
    if column.steps is not None:
        raise MismatchError(column.rows[0], 'is a feature list. Read its frames as "bytes".')
    if len(counts) < rows and feature.default is None:
        raise _missing(column, rows)
    images = [np.array(feature.default or 0, np.uint8, ndmin=3)] * rows
    with closing(decode_images(list(encoded), feature)) as decoded:
        for row in column.rows:
            try:
                images[row] = next(decoded)
            except GlassrunError as error:
                raise MismatchError(row, str(error)) from None
    sizes = np.array([image.shape for image in images], np.int64).reshape(rows, 3)
    largest = zip(feature.shape, sizes.max(axis=0, initial=0), strict=True)
    batch = np.zeros((rows, *(size or found for size, found in largest)), np.uint8)
    if not feature._variable:
        for row, image in enumerate(images):
            batch[row] = image
        return Decoded(batch)
    for row, image in enumerate(images):
        batch[row, : len(image), : image.shape[1]] = image
    return Decoded(batch, sizes[:, 0].copy(), sizes[:, 1].copy())
