"""TensorBoard's message classes, each imported on first use: scalars need none of them."""

import importlib
from typing import Any

_MODULES = {
    "Event": "compat.proto.event_pb2",
    "GraphDef": "compat.proto.graph_pb2",
    "HParamsPluginData": "plugins.hparams.plugin_data_pb2",
    "HistogramProto": "compat.proto.summary_pb2",
    "Layout": "plugins.custom_scalar.layout_pb2",
    "MeshPluginData": "plugins.mesh.plugin_data_pb2",
    "PrCurvePluginData": "plugins.pr_curve.plugin_data_pb2",
    "ProjectorConfig": "plugins.projector.projector_config_pb2",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    globals()[name] = getattr(importlib.import_module(f"tensorboard.{_MODULES[name]}"), name)
    return globals()[name]


def summary(*values: dict[str, Any]) -> bytes:
    """An Event, as yet without time or step, that holds these Summary.Value messages."""
    return bytes(__getattr__("Event")(summary={"value": values}).SerializeToString())


def plugin(name: str, content: Any = None) -> dict[str, Any]:
    """The SummaryMetadata that sends a tag to one dashboard."""
    encoded = b"" if content is None else content.SerializeToString()
    return {"plugin_data": {"plugin_name": name, "content": encoded}}


def tensor(dtype: str, shape: tuple[int, ...], **values: Any) -> dict[str, Any]:
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **values}
