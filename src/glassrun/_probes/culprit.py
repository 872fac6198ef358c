"""Finds the operation that made a step non-finite, by replaying the step and watching each one.

The first NaN or infinity is often harmless: a mask of -inf, or an empty cell that a layer fills.
So each non-finite tensor inherits its origin from the inputs that spoiled it, and the culprit is
the origin of what reaches the loss or a gradient.
"""

import ast
import functools
import linecache
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._probes import tracing
from glassrun._probes.capturing import module_paths
from glassrun._probes.tracing import Operation, Tracer, memory_of
from glassrun._torch import private
from glassrun._torch.nested import map_leaves, named_tensors, tensors_in

# In rising order of harm: -inf is usually a mask, and NaN is never meant.
_FINITE, _MINUS_INFINITY, _INFINITY, _NAN = range(4)
_WORDS = ("finite values", "-inf", "inf", "NaN")


def find_culprit(model: nn.Module, batch: Any, replay: Callable[[], object]) -> str:
    """Say what spoiled the step whose forward and backward passes `replay` runs on `batch`."""
    tracer = _Origins(model)
    for name, tensor in named_tensors("batch", batch):
        tracer.blame(tensor, f"The data itself is not finite: {name}")
    for name, tensor in model.named_parameters():
        tracer.blame(tensor, f"The parameter {name} was not finite before the step: it")
    for name, tensor in model.named_buffers():
        tracer.blame(tensor, f"The buffer {name} was not finite before the step: it", meant=True)
    try:
        with torch.compiler.set_stance("force_eager"), tracer.tracing(private.REPORT):
            replay()
    except Exception as error:  # whatever went wrong, the first failure is the one to report
        first = next((origin for origin in tracer.history if not origin.meant), None)
        stopped = f"The replay stopped early ({type(error).__name__}: {error})."
        return stopped if first is None else f"{first.report}\n{stopped}"
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    spoiled = [tracer.origin_of(gradient) for gradient in gradients if _harm(gradient)]
    spoiled = [tracer.loss_origin] if tracer.loss_origin else spoiled
    if origins := [origin for origin in spoiled if origin]:
        return min(origins, key=lambda origin: (origin.meant, origin.order)).report
    return (
        "The loss and gradients were finite when the step was replayed without compilation. "
        "The cause may be a compiled or non-deterministic kernel, another process's share of the "
        "batch, or gradients so large that their norm overflows."
    )


@dataclass(frozen=True)
class _Origin:
    report: str
    order: int
    meant: bool  # written on purpose, as a constant


@dataclass(frozen=True)
class _Place:
    module: str
    frames: tuple[tuple[str, int], ...]  # file and line outside PyTorch, innermost first
    iteration: int
    loop_variables: tuple[str, ...]

    def lines(self) -> Iterator[str]:
        yield f"  module:    {self.module}"
        for depth, (file, line) in enumerate(self.frames[:4]):
            yield f"  {'called at:' if depth else 'source:   '} {file}:{line}"
            yield f"                 {linecache.getline(file, line).strip()}"
        if self.iteration or self.loop_variables:
            variables = f" ({', '.join(self.loop_variables)})" if self.loop_variables else ""
            yield f"  loop:      iteration {self.iteration} of this line, from 0{variables}"


class _Origins(Tracer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.paths = module_paths(model)
        self.history: list[_Origin] = []
        self.loss_origin: _Origin | None = None
        self._visits: Counter[object] = Counter()
        self._forward_places: dict[int, _Place] = {}  # by the number of the autograd node

    def blame(self, tensor: Tensor, subject: str, *, meant: bool = False) -> None:
        if _harm(tensor):
            first = (~_values(tensor).isfinite()).nonzero()[0].tolist()
            report = f"{subject} is {_describe(tensor)}, the first at index {first}."
            self.by_memory[memory_of(_values(tensor))] = self._new_origin(report, meant)

    def origin_of(self, value: Any) -> _Origin | None:
        return self.by_memory.get(memory_of(_values(value))) if isinstance(value, Tensor) else None

    def on_operation(self, operation: Operation) -> Any:
        name, args = operation.name, operation.args
        if getattr(operation.operator, "is_view", False) or "empty" in name:
            return operation.run()
        leaves: list[Any] = []
        map_leaves(leaves.append, (args, operation.kwargs))
        inputs = [x for x in leaves if isinstance(x, Tensor | float)]
        if name in ("copy_", "fill_", "zero_") or name.startswith("new_"):
            inputs = inputs[1:]  # its values are not read
        spoiled = [(harm, self.origin_of(x)) for x in inputs if (harm := _harm(x))]
        if name == "ones_like" and spoiled and args[0].numel() == 1:  # how backward() begins
            self.loss_origin = self.loss_origin or spoiled[0][1]
        if name.endswith("_"):  # it is about to overwrite its first input
            inputs = [x.clone() if x is args[0] else x for x in inputs]
        heading, place = self._locate(operation)
        result = operation.run()
        for output in tensors_in(result):
            if harm := _harm(output):
                worst, origin = max(spoiled, key=_suspicion, default=(_FINITE, None))
                if origin is None or (origin.meant and harm > worst):
                    report = [f"{heading} produced {_WORDS[harm]}.", *place.lines()]
                    report += [f"  input:     {_describe(x)}" for x in inputs[:6]]
                    report += [f"  output:    {_describe(output)}"]
                    origin = self._new_origin("\n".join(report), meant=harm <= worst)
                self.by_memory[memory_of(_values(output))] = origin
        return result

    def _new_origin(self, report: str, meant: bool) -> _Origin:
        self.history.append(_Origin(report, len(self.history), meant))
        return self.history[-1]

    def _locate(self, operation: Operation) -> tuple[str, _Place]:
        """The pass that is running, and the line of the forward pass that it belongs to."""
        node = private.current_node()
        if node is None or torch.is_grad_enabled():  # the latter: a checkpoint's recomputation
            place = self._current_place(operation)
            self._forward_places.setdefault(private.next_node_number() - 1, place)
            return f"In the forward pass, {operation.name}", place
        self._visits.clear()  # the next micro-batch counts its iterations afresh
        known = self._forward_places.get(private.member(node, "_sequence_nr")())
        heading = f"In the backward pass, {node.name()} (at its operation {operation.name})"
        return heading, known or self._current_place(operation)

    def _current_place(self, operation: Operation) -> _Place:
        frames: list[tuple[str, int]] = []
        module, site, variables = None, [], []
        for frame in tracing.frames_within("find_culprit", operation.caller):
            file, line = frame.f_code.co_filename, frame.f_lineno
            site.append((frame.f_code, frame.f_lasti))
            # Unlike `following_modules`, this sees a module's other methods too.
            if module is None and frame.f_code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                module = owner if isinstance(owner, nn.Module) and owner in self.paths else None
            # The trainer's own lines and loops matter only if the fault lies in one of them.
            if tracing.is_users(file) or not (frames or tracing.is_library(file)):
                frames.append((file, line))
                for name in _loop_variables(file, line):
                    if isinstance(value := frame.f_locals.get(name), int):
                        variables.append(f"{name} = {value}")
        key = (module, operation.name, *site)
        self._visits[key] += 1
        where = "none (outside the model)"
        if module is not None:
            where = f"{self.paths[module] or 'the model itself'} ({type(module).__name__})"
        return _Place(where, tuple(frames), self._visits[key] - 1, tuple(variables))


@functools.cache
def _loops(file: str) -> list[ast.For]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For)]


@functools.cache
def _loop_variables(file: str, line: int) -> list[str]:
    """The targets of the `for` statements around a line."""
    around = [loop for loop in _loops(file) if loop.lineno < line <= (loop.end_lineno or 0)]
    names = [node for loop in around for node in ast.walk(loop.target)]
    return [node.id for node in names if isinstance(node, ast.Name)]


def _suspicion(spoiled: tuple[int, _Origin | None]) -> tuple[int, bool, int]:
    harm, origin = spoiled
    return (harm, not origin.meant, -origin.order) if origin else (harm, False, -sys.maxsize)


def _values(value: Tensor | float) -> Tensor:
    """A dense tensor of the real numbers in `value` that this process holds."""
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    value = getattr(value, "_local_tensor", value).detach()
    assert isinstance(value, Tensor)
    value = private.sparse_values(value) if value.is_sparse else value
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def _harm(value: Tensor | float) -> int:
    values = _values(value)
    if not values.is_floating_point() or not values.numel():
        return _FINITE
    low, high = map(float, values.aminmax())
    if math.isnan(high):
        return _NAN
    return _INFINITY if high == math.inf else _MINUS_INFINITY if low == -math.inf else _FINITE


def _describe(value: Tensor | float) -> str:
    if isinstance(value, float):
        return f"the number {value:g}"
    values = _values(value).cpu().double()
    parts = [f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"]
    if (finite := values[values.isfinite()]).numel():
        parts.append(f"from {float(finite.min()):.4g} to {float(finite.max()):.4g}")
    counts = {"NaN": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
    parts += [f"with {int(mask.sum())} {word}" for word, mask in counts.items() if mask.any()]
    return ", ".join(parts)
