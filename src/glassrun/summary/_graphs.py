"""Graphs of PyTorch and ONNX models."""

import importlib
import sys
from typing import Any

from glassrun._util.errors import GlassrunError, import_extra
from glassrun.summary import _protos

_VERSIONS = {"producer": 22}


def torch_graph(model: Any, inputs: Any, verbose: bool) -> bytes:
    if "torch" not in sys.modules or not callable(model):
        raise GlassrunError(f"add_graph expected a torch module, found {type(model).__name__}.")
    # Summaries do without torch, but whoever passes a module has already imported it.
    dataflow = importlib.import_module("glassrun._probes.dataflow")
    try:
        nodes = dataflow.watch(model, inputs)
    except Exception as error:
        raise GlassrunError(f"add_graph could not run the model: {error}") from error
    graph = _protos.GraphDef(versions=_VERSIONS)
    for name, operation, sources, shapes, details in nodes:
        if verbose:
            print(f"{name} = {operation}({', '.join(sources)})", *map(list, shapes))
        node = graph.node.add(name=name, op=operation, input=sources)
        node.attr["details"].s = details.encode()
        for shape in shapes:
            node.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in shape])
    return _event(graph)


def onnx_graph(path: Any) -> bytes:
    onnx = import_extra("onnx", "onnx")
    from google.protobuf.message import DecodeError

    try:
        source = onnx.load(path, load_external_data=False).graph
    except DecodeError as error:
        raise GlassrunError(f"{path} is not an ONNX model ({error}).") from error
    graph = _protos.GraphDef(versions=_VERSIONS)
    computed = {output: node.output[0] for node in source.node for output in node.output}
    for value in (*source.input, *source.output):
        if value.name not in computed:
            node = graph.node.add(name=value.name, op="Variable")
            node.attr["dtype"].type = value.type.tensor_type.elem_type
            node.attr["shape"].shape.SetInParent()
            for dimension in value.type.tensor_type.shape.dim:
                node.attr["shape"].shape.dim.add(size=dimension.dim_value)
    for operation in source.node:
        inputs = [computed.get(name, name) for name in operation.input if name]
        node = graph.node.add(name=operation.output[0], op=operation.op_type, input=inputs)
        settings = map(onnx.helper.printable_attribute, operation.attribute)
        node.attr["parameters"].s = ", ".join(settings).encode()
    return _event(graph)


def _event(graph: Any) -> bytes:
    return bytes(_protos.Event(graph_def=graph.SerializeToString()).SerializeToString())
