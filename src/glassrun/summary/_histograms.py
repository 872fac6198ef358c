"""Histograms, in the buckets that torch's writer uses."""

from functools import cache
from typing import Any

import numpy as np

from glassrun.records._kernel import kernel
from glassrun.summary import _protos
from glassrun.summary._codec import codec
from glassrun.summary._values import Array, Call, Encode


@cache
def default_edges() -> Array:
    """Zero, and ±1e-12 growing by a tenth up to 1e20. The rounding of each product matters."""
    positive = [1e-12]
    while positive[-1] * 1.1 < 1e20:
        positive.append(positive[-1] * 1.1)
    return np.array([*(-edge for edge in reversed(positive)), 0.0, *positive])


@cache
def _default_binner(dtype: type) -> Any:
    # Without the outermost edges, values beyond ±1e20 fall in the outer buckets.
    return codec.Binner(default_edges()[1:-1], dtype)


def histogram(call: Call, values: Any, bins: Any, max_bins: int | None) -> Encode:
    array = call.array(values)
    if max_bins is not None and max_bins < 1:
        raise call.error(f"max_bins must be at least 1, found {max_bins}.")
    if not isinstance(bins, str):
        bins = call.now(bins).tolist() if np.iterable(bins) else bins
    if bins != "tensorflow":
        try:
            np.histogram_bin_edges([0.0], bins)
        except (TypeError, ValueError) as error:
            raise call.error(f"bins={bins!r:.60} will not do ({error}).") from error

    def encode() -> bytes:
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        flat = np.require(array.ravel("K"), dtype, ["CONTIGUOUS", "ALIGNED"])
        counts, (count, low, high, total, squares) = _default_binner(dtype).count(flat)
        edges = default_edges()
        if count < flat.size:
            call.warn_once(
                "finite",
                f"{flat.size - count} of {flat.size} values are NaN or infinite, "
                "and are left out of the histogram.",
            )
        if not count:
            return _message(call.tag, (0, 0, 0, 0, 0), np.zeros(1), np.zeros(1))
        if bins != "tensorflow":
            try:
                counts, edges = np.histogram(flat[np.isfinite(flat)].astype(np.float64), bins)
            except (ValueError, IndexError) as error:  # NumPy 1 raises the latter.
                raise call.error(
                    f"bins={bins!r:.60} cannot divide the values from {low:g} to {high:g}."
                ) from error
        limits = edges[1:]
        if max_bins is not None and len(counts) > max_bins:
            width = len(counts) // max_bins
            starts = np.arange(0, len(counts), width)
            counts, limits = (
                np.add.reduceat(counts, starts),
                np.append(edges[starts[1:]], edges[-1]),
            )
        # Empty outer buckets would come out inverted, since min and max replace the outer edges.
        used = np.flatnonzero(counts)
        kept = slice(used[0], used[-1] + 1) if used.size else slice(1)
        statistics = (low, high, count, total, squares)
        return _message(call.tag, statistics, limits[kept], counts[kept])

    return encode


def raw_histogram(call: Call, statistics: tuple[Any, ...], limits: Any, counts: Any) -> Encode:
    limits, counts, *numbers = call.arrays(limits, counts, *statistics)
    if limits.ndim != 1 or limits.shape != counts.shape:
        raise call.error(
            f"expected one right edge for each bucket, found bucket_limits of shape {limits.shape} "
            f"and bucket_counts of shape {counts.shape}."
        )
    readers = [call.scalar(number) for number in numbers]
    return lambda: _message(call.tag, tuple(read() for read in readers), limits, counts)


def _message(tag: str, statistics: tuple[float, ...], limits: Array, counts: Array) -> bytes:
    fields = dict(zip(("min", "max", "num", "sum", "sum_squares"), statistics, strict=True))
    message = _protos.HistogramProto(**fields)
    # `bucket_limit` and `bucket`, packed. From lists, protobuf would look at each number.
    size = kernel.pack_varints(np.array([8 * len(limits)], np.int64))
    for key, numbers in ((b"\x32", limits), (b"\x3a", counts)):
        message.MergeFromString(key + size + numbers.astype("<f8").tobytes())
    return _protos.summary({"tag": tag, "histo": message})
