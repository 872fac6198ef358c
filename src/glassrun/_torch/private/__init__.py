"""The one door to the parts of PyTorch that it does not promise to keep.

Each part is looked up when it is first used, so that its loss costs only the feature that needs
it. Those in `_NEEDED` are attributes of this module: write `private.current_node()` where it is
used, and never import one by name. The functions have a public way to do their job without.
"""

import functools
import math
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from glassrun._util.errors import GlassrunError

OLDEST, NEWEST_TESTED = "2.9", "2.16"
_BROADCAST_BYTES = 1 << 27


class _Part(NamedTuple):
    path: str  # module:attribute
    feature: str
    since: str = OLDEST


GRAPHS = "Drawing a graph"
REPORT = "The NaN report"
_CAPTURE = "Capturing probes"
_COMPILED = "Capturing probes in compiled code"
_RECURRENT = "Exporting an LSTM or GRU for sequences of any length"
_NEEDED = {
    "current_node": _Part("torch:_C._current_autograd_node", REPORT),
    "next_node_number": _Part("torch:autograd._get_sequence_nr", REPORT),
    "sparse_values": _Part("torch:Tensor._values", REPORT),
    "current_backward_pass": _Part("torch:_C._current_graph_task_id", _CAPTURE),
    "tree_map_only": _Part("torch.utils._pytree:tree_map_only", _COMPILED),
    "with_side_effects": _Part(
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer", _COMPILED
    ),
    "lstm_as_loop": _Part(
        "torch.export._patches:register_lstm_while_loop_decomposition", _RECURRENT, "2.11"
    ),
    "gru_as_loop": _Part(
        "torch.export._patches:register_gru_while_loop_decomposition", _RECURRENT, "2.11"
    ),
}
# Attributes of PyTorch's objects, and the features that read them.
_MEMBERS = {
    "_sequence_nr": REPORT,
    "_forward_pre_hooks": _CAPTURE,
    "_forward_hooks": _CAPTURE,
    "_forward_hooks_always_called": _CAPTURE,
    "_base": "Capturing gradients",
    "_version": "Capturing gradients",
    "_schema": "Watching operators",
    "_dispatch_cache": _RECURRENT,
}


@functools.cache
def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def __getattr__(name: str) -> Any:
    if name not in _NEEDED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _need(_NEEDED[name])


def _need(part: _Part) -> Any:
    if (found := _find(part.path)) is None:
        raise _missing(part)
    return found


def member(owner: object, name: str) -> Any:
    """A private attribute of a tensor, a module or another of PyTorch's objects."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _missing(_Part(f"{type(owner).__name__}:{name}", _MEMBERS[name])) from None


def _missing(part: _Part) -> GlassrunError:
    if torch.__version__ < part.since:  # This string compares as a version.
        return GlassrunError(
            f"{part.feature} needs PyTorch {part.since} or later, and this is {torch.__version__}."
        )
    return GlassrunError(
        f"{part.feature} needs {part.path.replace(':', '.')}, which PyTorch {torch.__version__} "
        f"lacks. Use PyTorch {part.since} to {NEWEST_TESTED}, or a later glassrun."
    )


def foreach_mul_(tensors: list[Tensor], factor: Tensor | float) -> None:
    if tensors and (together := _find("torch:_foreach_mul_")):
        together(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors and (together := _find("torch:_foreach_lerp_")):
        together(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


def foreach_copy_(tensors: list[Tensor], sources: list[Tensor]) -> None:
    if tensors and (together := _find("torch:_foreach_copy_")):
        together(tensors, sources)
        return
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


def foreach_norm(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's Euclidean norm."""
    if tensors and (together := _find("torch:_foreach_norm")):
        return list(together(tensors))
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def joint_norm(tensors: list[Tensor]) -> float:
    """Of a few small tensors of one type on the CPU, at a third of the cost of `foreach_norm`."""
    if not tensors or not (flatten := _find("torch:_C._nn.flatten_dense_tensors")):
        return math.hypot(*map(float, foreach_norm(tensors)))
    flat = flatten(tensors)
    return math.sqrt(flat.dot(flat).item())


def may_be_sparse_or_reentrant(node: Any) -> bool:
    """Of an autograd node. One that is custom or compiled may do anything."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return True
    return getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False)


def gradient_hooks(tensor: Tensor) -> list[Any]:
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return [hook for name in names for hook in (getattr(tensor, name, None) or {}).values()]


def all_finite(tensors: list[Tensor]) -> bool:
    """For dense float32 tensors on the CPU, at a quarter of the cost of their norms.

    It writes each value back unchanged, so give it gradients, not weights that autograd holds.
    """
    if not tensors or not (check := _find("torch:_amp_foreach_non_finite_check_and_unscale_")):
        return all(bool(tensor.isfinite().all()) for tensor in tensors)
    found = torch.zeros(1, dtype=torch.float32, device="cpu")
    check(tensors, found, _one())
    return not found.item()


@functools.cache
def _one() -> Tensor:
    return torch.ones(1, dtype=torch.float32, device="cpu")


def broadcast(tensors: Sequence[Tensor], group: Any = None) -> None:
    """Overwrite the tensors of every process with those of the first, in few messages."""
    detached = [tensor.detach() for tensor in tensors]
    if detached and (together := _find("torch.distributed:_broadcast_coalesced")):
        together(group or dist.group.WORLD, detached, _BROADCAST_BYTES, 0)
        return
    for tensor in detached:
        dense = tensor.contiguous()
        dist.broadcast(dense, 0, group)
        tensor.copy_(dense)


def cpu_has_bfloat16() -> bool:
    if capabilities := getattr(torch.cpu, "get_capabilities", None):
        return bool(capabilities().get("avx512_bf16"))
    supported = _find("torch:cpu._is_avx512_bf16_supported")
    return bool(supported and supported())


def blocked_linear() -> tuple[Callable[..., Tensor], Callable[..., Tensor]] | None:
    """oneDNN's operators that lay a weight out in blocks and multiply by it, if there are any."""
    lay_out = _find("torch:ops.mkldnn._reorder_linear_weight")
    multiply = _find("torch:ops.mkldnn._linear_pointwise")
    return (lay_out, multiply) if lay_out and multiply else None


def is_exporting() -> bool:
    """In PyTorch 2.9 to 2.11 the public function says yes in all compiled code."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return bool(torch.compiler.is_exporting() if flag is None else flag)


@functools.cache
def keep_in_inductor(namespace: str) -> None:
    """Older Inductors drop an operator that has no result, even one marked as having effects."""
    if torch.__version__ < "2.11":
        kernel = _need(_Part("torch._inductor.ir:FallbackKernel", _COMPILED))
        has_effects = kernel.has_side_effects
        kernel.has_side_effects = lambda self: (
            getattr(self.op_overload, "namespace", None) == namespace or has_effects(self)
        )


def never_compile_alone(*functions: Callable[..., Any]) -> None:
    """They still join the graph of their caller. Without this, they cost needless compilations."""
    paths = ("_FrameExecStrategy", "_FrameAction.SKIP", "set_code_exec_strategy")
    strategy, skip, choose = (_find(f"torch:_C._dynamo.eval_frame.{path}") for path in paths)
    if strategy and skip is not None and choose:
        for function in functions:
            choose(function.__code__, strategy(skip, skip))


def intercepting(run: Callable[[Any, Any, Any], Any], feature: str) -> AbstractContextManager[Any]:
    """Have `run(operator, args, kwargs)` carry out every operator, in backward passes too."""
    base: Any = _need(_Part("torch.utils._python_dispatch:TorchDispatchMode", feature))

    class Interceptor(base):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(func, args, kwargs or {})

    return Interceptor()
