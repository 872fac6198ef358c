"""Each format as a pair: from a model to a file's bytes, and from those to something that runs."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from glassrun._serving.export.interface import Example, Served
from glassrun._torch import private
from glassrun._torch.modules import named_state, plain_name
from glassrun._util.errors import GlassrunError, import_extra

SETTINGS_KEY = "glassrun"
_MOST_ONNX_BYTES = 2**31 - 2**24  # Protobuf's limit, less some room for the graph.


class Format(NamedTuple):
    write: Callable[[Served, Any, str], bytes]
    load: Callable[[Served, bytes], Callable[..., Any]]


def _write_safetensors(served: Served, example: Example | None, settings: str) -> bytes:
    state = named_state(served.model)
    for name in (name for name, value in state.items() if not isinstance(value, Tensor)):
        raise GlassrunError(f"safetensors holds only tensors, and the model's {name!r} is none.")
    # Copies, so that tied weights are stored under each of their names.
    copies = {k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    return safetensors.torch.save(copies, {"format": "pt", SETTINGS_KEY: settings})


def _load_safetensors(served: Served, content: bytes) -> Callable[..., Any]:
    stored = safetensors.torch.load(content)
    weights = {f"model.{name}": stored[plain_name(name)] for name in served.model.state_dict()}
    return lambda *inputs: torch.func.functional_call(served, weights, inputs, tie_weights=False)


def _program(served: Served, example: Example) -> torch.export.ExportedProgram:
    # A size of 1 would be taken for a constant.
    inputs, free = example.sized(2), torch.export.Dim.DYNAMIC
    axes = tuple(dict.fromkeys(named, free) for named in example.free_axes())
    with ExitStack() as stack:
        try:
            stack.enter_context(recurrent_layers_as_loops())
        except GlassrunError as error:
            recurrent = any(isinstance(module, nn.LSTM | nn.GRU) for module in served.modules())
            if recurrent and any(1 in named for named in axes):
                raise GlassrunError(f"{error} Or export it for one fixed length.") from None
        program = torch.export.export(served, inputs, dynamic_shapes=(axes,))
    # They would be pickled, and may be somebody's data.
    program.example_inputs = None
    return program


@contextmanager
def recurrent_layers_as_loops() -> Iterator[None]:
    """PyTorch would unroll a recurrent layer for the example's length."""

    def forget_kernels() -> None:
        # Each operator remembers how it was last traced, whatever has been registered since.
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            private.member(operator, "_dispatch_cache").clear()

    forget_kernels()
    try:
        with private.lstm_as_loop(), private.gru_as_loop():
            yield
    finally:
        forget_kernels()


def _write_pt2(served: Served, example: Example, settings: str) -> bytes:
    program, file = _program(served, example), io.BytesIO()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It quotes source files and their paths.
    torch.export.save(program, file, extra_files={SETTINGS_KEY: settings})
    return file.getvalue()


def _load_pt2(served: Served, content: bytes) -> Callable[..., Any]:
    return torch.export.load(io.BytesIO(content)).module()


def _write_onnx(served: Served, example: Example, settings: str) -> bytes:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    size = sum(tensor.nbytes for tensor in (*served.parameters(), *served.buffers()))
    if size > _MOST_ONNX_BYTES:
        raise GlassrunError(
            f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2. "
            "Export as pt2 or safetensors."
        )
    converted: Any = torch.onnx.export(
        _program(served, example),
        input_names=list(example.inputs),
        output_names=[
            f"{k}_" if k in example.inputs else k for k in served.named(*example.sized(2))
        ],
        verbose=False,
    )
    graph = converted.model.graph
    names: dict[str, str] = {}
    for value, axes in zip(graph.inputs, example.free_axes(), strict=True):
        names |= {str(value.shape[axis]): name for axis, name in axes.items()}
    _rename_axes(graph, names)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # They quote source files and their paths.
    converted.model.metadata_props[SETTINGS_KEY] = settings
    return bytes(converted.model_proto.SerializeToString())


def _rename_axes(graph: Any, names: dict[str, str]) -> None:
    """Within expressions too, such as `2*s31`. PyTorch 2.9 has no method for it."""
    values = [value for node in graph.all_nodes() for value in (*node.inputs, *node.outputs)]
    for value in (*graph.inputs, *values):
        if value is not None and value.shape is not None:
            shape = value.shape.copy()
            for axis, size in enumerate(shape):
                if text := getattr(size, "value", None):
                    shape[axis] = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)
            value.shape = shape


def _load_onnx(served: Served, content: bytes) -> Callable[..., Any]:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def call(*inputs: Tensor) -> list[Tensor]:
        feed = {slot.name: t.numpy() for slot, t in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return call


FORMATS = {
    "safetensors": Format(_write_safetensors, _load_safetensors),
    "pt2": Format(_write_pt2, _load_pt2),
    "onnx": Format(_write_onnx, _load_onnx),
}


@contextmanager
def exporters_silenced() -> Iterator[None]:
    """They warn of their own internals, and print whole graphs when they fail."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
