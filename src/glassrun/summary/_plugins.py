"""The summaries that travel as tensors or as metadata, each for one of TensorBoard's plugins."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from glassrun.summary import _protos
from glassrun.summary._values import Array, Call, Encode

MAX_THRESHOLDS = 127
TEXT_SUFFIX = "/text_summary"
HPARAMS_TAG = "_hparams_/session_start_info"
_DTYPES = {"float16": "DT_HALF", "float32": "DT_FLOAT", "float64": "DT_DOUBLE"}


def scalar_tensor(call: Call, value: Any, double_precision: bool) -> Encode:
    read = call.scalar(value)

    def encode() -> bytes:
        # The Rust loader shows float32 only, so a double travels beside its rounded value.
        exact = [read()] if double_precision else []
        tensor = {"dtype": "DT_FLOAT", "float_val": [read()], "double_val": exact}
        return _protos.summary(_value(call.tag, tensor, "scalars"))

    return encode


def text(call: Call, string: Any) -> Encode:
    if not isinstance(string, str):
        raise call.error(f"expected a str, found {type(string).__name__}.")
    tensor = _protos.tensor("DT_STRING", (1,), string_val=[string.encode(errors="replace")])
    return lambda: _protos.summary(_value(call.tag + TEXT_SUFFIX, tensor, "text"))


def tensor(call: Call, value: Any) -> Encode:
    array = call.any_array(value)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise call.error(f"expected numbers of at most 64 bits, found {array.dtype}.")
    if array.nbytes >= 2**31 - 2**16:
        raise call.error(f"a summary holds under 2 GiB, and this takes {array.nbytes:,} bytes.")
    return lambda: _protos.summary(_value(call.tag, _tensor(array), "tensor"))


def pr_curve(
    call: Call, labels: Any, predictions: Any, num_thresholds: int, weights: Any
) -> Encode:
    labels, predictions, weights = call.arrays(
        labels, predictions, 1 if weights is None else weights
    )
    if labels.size != predictions.size or weights.size not in (1, labels.size):
        raise call.error(
            f"expected a label and a weight for each prediction, found labels {labels.shape}, "
            f"predictions {predictions.shape} and weights {weights.shape}."
        )
    if num_thresholds < 2:
        raise call.error(f"num_thresholds must be at least 2, found {num_thresholds}.")
    size = min(num_thresholds, MAX_THRESHOLDS)

    def encode() -> bytes:
        scores = predictions.ravel()
        if not ((scores >= 0) & (scores <= 1)).all():
            call.warn_once("range", "predictions outside [0, 1] are clipped. Are they logits?")
        buckets = (np.nan_to_num(scores).clip(0, 1) * (size - 1)).astype(np.intp)
        truth = labels.ravel().astype(np.float64)
        # At each threshold, the weight of what is predicted at or above it.
        true, false = (
            np.bincount(buckets, share * weights.ravel(), size)[::-1].cumsum()[::-1]
            for share in (truth, 1 - truth)
        )
        precision, recall = true / np.maximum(true + false, 1e-7), true / max(true[0], 1e-7)
        return _curve(call.tag, [true, false, false[0] - false, true[0] - true, precision, recall])

    return encode


def raw_pr_curve(call: Call, *rows: Any) -> Encode:
    arrays = call.arrays(*rows)
    shapes = [array.shape for array in arrays]
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise call.error(f"expected six lists of one length, found shapes {shapes}.")
    return lambda: _curve(call.tag, arrays)


def _curve(tag: str, rows: list[Array]) -> bytes:
    content = _protos.PrCurvePluginData(num_thresholds=len(rows[0]))
    return _protos.summary(_value(tag, _tensor(np.array(rows, np.float32)), "pr_curves", content))


def mesh(call: Call, vertices: Any, colors: Any, faces: Any, config: Any) -> Encode:
    given = {"VERTEX": vertices, "FACE": faces, "COLOR": colors}
    given = {part: value for part, value in given.items() if value is not None or part == "VERTEX"}
    parts = dict(zip(given, call.arrays(*given.values()), strict=True))
    for part, array in parts.items():
        if array.ndim != 3 or array.shape[2] != 3:
            raise call.error(f"expected each {part.lower()} in [batch, n, 3], found {array.shape}.")
    json_config = json.dumps(config or {}, sort_keys=True)
    components = sum(1 << _protos.MeshPluginData.ContentType.Value(part) for part in parts)

    def value(part: str, array: Array) -> dict[str, Any]:
        content = _protos.MeshPluginData(
            name=call.tag,
            content_type=part,
            components=components,
            shape=array.shape,
            json_config=json_config,
        )
        return _value(f"{call.tag}_{part}", _tensor(array.astype(np.float32)), "mesh", content)

    return lambda: _protos.summary(*(value(part, array) for part, array in parts.items()))


def custom_scalars(call: Call, layout: Mapping[str, Mapping[str, Any]]) -> bytes:
    message = _protos.Layout()
    for title, charts in layout.items():
        category = message.category.add(title=title)
        for name, chart in charts.items():
            kind, tags = chart if len(chart) == 2 else (None, "")
            if isinstance(tags, str) or (kind == "Margin" and len(tags) != 3):
                raise call.error(
                    f"expected chart {name!r} as ['Multiline', [tag, ...]] or "
                    f"['Margin', [value, lower, upper]], found {chart!r}."
                )
            if kind == "Margin":
                series = dict(zip(("value", "lower", "upper"), tags, strict=True))
                category.chart.add(title=name, margin={"series": [series]})
            else:
                category.chart.add(title=name, multiline={"tag": tags})
    tensor = _protos.tensor("DT_STRING", (), string_val=[message.SerializeToString()])
    return _protos.summary(_value("custom_scalars__config__", tensor, "custom_scalars"))


def hparam_cells(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """What the dashboard can show: a boolean, number or string under each dotted name."""
    cells: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if hasattr(value, "__array__"):
            call = Call(name, set())
            array = call.any_array(value)
            call.wait()
            value = array.item() if array.size == 1 else array.tolist()
        if isinstance(value, Mapping):
            cells |= hparam_cells(value, f"{name}.")
        elif isinstance(value, bool | str):
            cells[name] = value
        elif isinstance(value, int | float):
            # A double would round a long seed, and the dashboard's JSON has no infinity.
            exact = abs(value) <= 2**53 if isinstance(value, int) else np.isfinite(value)
            cells[name] = value if exact else str(value)
        elif isinstance(value, list | tuple):
            cells[name] = json.dumps(value, default=str)
        elif value is not None:
            cells[name] = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return cells


def hparams(cells: Mapping[str, Any], finished: bool) -> bytes:
    """There is no experiment summary: the first one found would fix the columns of every run."""
    start = _protos.HParamsPluginData(session_start_info={})
    for name, cell in cells.items():
        kind = "bool" if isinstance(cell, bool) else "string" if isinstance(cell, str) else "number"
        setattr(start.session_start_info.hparams[name], f"{kind}_value", cell)
    contents = {HPARAMS_TAG: start}
    if finished:
        end = _protos.HParamsPluginData(session_end_info={"status": "STATUS_SUCCESS"})
        contents["_hparams_/session_end_info"] = end
    values = [
        {"tag": tag, "metadata": _protos.plugin("hparams", content)}
        for tag, content in contents.items()
    ]
    return _protos.summary(*values)


def _tensor(array: Array) -> dict[str, Any]:
    dtype = _DTYPES.get(array.dtype.name, f"DT_{array.dtype.name.upper()}")
    content = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return _protos.tensor(dtype, array.shape, tensor_content=content)


def _value(tag: str, tensor: dict[str, Any], plugin: str, content: Any = None) -> dict[str, Any]:
    return {"tag": tag, "tensor": tensor, "metadata": _protos.plugin(plugin, content)}
