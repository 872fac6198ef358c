"""Graphs of PyTorch and ONNX models. Whoever passes a module has already imported torch."""

import contextlib
import copy
import importlib
import inspect
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from glassrun._util.errors import GlassrunError, import_extra
from glassrun.summary import _protos
from glassrun.summary._values import is_torch_tensor

_VERSIONS = {"producer": 22}


def torch_graph(model: Any, inputs: Any, verbose: bool) -> bytes:
    """Trace a copy of the model on a copy of the inputs, so that training is unaffected."""
    torch = sys.modules.get("torch")
    if torch is None or not callable(model):
        raise GlassrunError(f"add_graph expected a torch module, found {type(model).__name__}.")
    trees = importlib.import_module("torch.utils._pytree")
    tracer = importlib.import_module("torch.utils.tensorboard._pytorch_graph")
    is_module = isinstance(model, torch.nn.Module)
    model = _stand_in(torch, model, {}) if is_module else model
    leaves, structure = trees.tree_flatten(
        _arguments(model.forward if is_module else model, inputs)
    )
    tensors = tuple(leaf.detach().clone() for leaf in leaves if is_torch_tensor(leaf))

    def forward(wrapper: Any, *traced: Any) -> Any:
        """The tracer takes and gives tensors only; everything else becomes a constant."""
        remaining = iter(traced)
        filled = [next(remaining) if is_torch_tensor(leaf) else leaf for leaf in leaves]
        args, kwargs = trees.tree_unflatten(filled, structure)
        outputs = wrapper.model(*args, **kwargs)
        return tuple(_tensors_in(outputs))

    wrapper = type("Model", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = model
    # Where the tracer takes the model as it is, the graph is the one that torch's writer draws.
    plain = is_module and structure == trees.tree_structure((tensors, {}))
    candidates = [model, wrapper] if plain and len(tensors) == len(leaves) else [wrapper]
    with _undisturbed(torch, [*tensors, *wrapper.parameters()]):
        for candidate in candidates:
            try:
                if any(
                    map(torch.nn.parameter.is_lazy, wrapper.state_dict(keep_vars=True).values())
                ):
                    wrapper.eval()(*tensors)
                trace = torch.jit.trace(candidate.eval(), tensors, strict=False, check_trace=False)
                break
            except Exception as error:
                if candidate is wrapper:
                    raise GlassrunError(f"add_graph could not trace the model: {error}") from error
    graph = trace.graph
    torch._C._jit_pass_inline(graph)
    if verbose:
        print(graph)
    return _event(_protos.GraphDef(node=tracer.parse(graph, trace, tensors), versions=_VERSIONS))


def _arguments(forward: Any, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A sequence is spread over the parameters, as is a mapping whose keys name them."""
    if inputs is None:
        return (), {}
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(inputs, Mapping):
            inspect.signature(forward).bind(**inputs)
            return (), dict(inputs)
    if isinstance(inputs, list | tuple):
        try:
            inspect.signature(forward).bind(*inputs)
        except TypeError:
            return (inputs,), {}
        except ValueError:  # Scripted modules have no signature.
            pass
        return tuple(inputs), {}
    return (inputs,), {}


def _tensors_in(value: Any) -> Iterator[Any]:
    if is_torch_tensor(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    else:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for item in fields.values():
            if is_torch_tensor(item) or isinstance(item, list | tuple | Mapping):
                yield from _tensors_in(item)


def _stand_in(torch: Any, module: Any, copies: dict[int, Any]) -> Any:
    """An uncompiled copy. `deepcopy` fails on models that hold activations, locks or writers."""
    # A lazy module's first call removes a hook through a handle, which only deepcopy redirects.
    if isinstance(module, torch.jit.ScriptModule | torch.nn.modules.lazy.LazyModuleMixin):
        return copy.deepcopy(module)
    if "_orig_mod" in module._modules:
        return _stand_in(torch, module._orig_mod, copies)
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _stand_in(torch, module.module, copies)
    if id(module) in copies:
        return copies[id(module)]
    twin = copies[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        if is_torch_tensor(value):
            value = value.detach().clone()
        elif isinstance(value, torch.Generator):
            value = value.clone_state()
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        vars(twin)[name] = value
    vars(twin).pop("_compiled_call_impl", None)
    twin._backward_hooks.clear()  # The tracer refuses modules that have any.
    twin._backward_pre_hooks.clear()
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _stand_in(torch, child, copies)
    for name, parameter in module._parameters.items():
        twin._parameters[name] = copy.deepcopy(parameter, copies)
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else buffer.detach().clone()
    return twin


@contextlib.contextmanager
def _undisturbed(torch: Any, tensors: list[Any]) -> Iterator[None]:
    """Put the random generators back afterwards, and keep the tracer's warnings to itself."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, python_state)
        stack.callback(np.random.set_state, numpy_state)
        kind = next(iter(devices)).type if devices else "cpu"
        stack.enter_context(torch.random.fork_rng(list(devices), device_type=kind))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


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
