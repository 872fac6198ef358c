"""`capture`, and the values that it collects."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from glassrun._probes.recording import listening, map_tensors
from glassrun._torch import private
from glassrun._torch.modules import plain_name
from glassrun._util.errors import GlassrunError, unknown_name, warn

MAX_BYTES = 2**30


class Capture(dict[str, list[Any]]):
    """A dict from each captured name to a list, with one value for every time that its line ran.

    A value is a tensor or, for a module's output, tuples and dicts of tensors. The attribute
    `gradients` is a dict of the same layout, with None wherever no gradient arrived.
    """

    def __init__(self) -> None:
        self.gradients: dict[str, list[Any]] = {}
        self._module_paths: set[str] = set()

    def __missing__(self, name: str) -> list[Any]:
        if name in self._module_paths:
            raise GlassrunError(
                f"The module {name!r} exists, but was never called, or no pattern asked for it."
            )
        raise unknown_name("captured name", name, self)

    def stack(self, name: str, *, dim: int = 0) -> Any:
        """Stack the values of `name` along a new axis `dim`, in the order in which they came."""
        try:
            return _stacked(self[name], dim)
        except (RuntimeError, TypeError) as error:
            raise GlassrunError(
                f"Cannot stack {name!r}: {error}. Read its values one by one."
            ) from error


def _stacked(values: Sequence[Any], dim: int) -> Any:
    first = values[0]
    if isinstance(first, dict | tuple):
        keys = [list(one) if isinstance(one, dict) else list(range(len(one))) for one in values]
        if any(set(one) != set(keys[0]) for one in keys):
            raise TypeError("its values do not all have the same parts")
        parts = {key: _stacked([one[key] for one in values], dim) for key in keys[0]}
        return parts if isinstance(first, dict) else tuple(parts.values())
    return None if first is None else torch.stack(list(values), dim)


@contextmanager
def capture(
    model: nn.Module | None, *patterns: str, gradients: bool = False, max_bytes: int = MAX_BYTES
) -> Iterator[Capture]:
    """Collect copies of the probes and submodule outputs whose names match a glob.

        with capture(model, "blocks.*.scores", "head") as seen:
            model(inputs)
        seen["blocks.0.scores"]  # a list of tensors

    With no pattern, everything is collected. With `gradients=True`, a backward pass inside the
    block fills `seen.gradients`. If the copies grow beyond `max_bytes` in all, an error names the
    largest. Pass None as the model to capture the probes of plain functions.
    """
    collector = Collector(model, patterns or ["*"], gradients=gradients, max_bytes=max_bytes)
    with collector.collecting():
        yield collector.seen
    collector.check_patterns()


def module_paths(model: nn.Module) -> dict[nn.Module, str]:
    """Each module's dotted path, leaving out the wrappers that `torch.compile` adds."""
    return {
        module: plain_name(path)
        for path, module in model.named_modules()
        if "_orig_mod" not in dict(module.named_children())
    }


def _outline(tensor: Tensor) -> Tensor:
    """Its shape, without its memory."""
    return torch.empty(() if tensor.is_nested else tensor.shape, device="meta")


def _version(tensor: Tensor) -> int:
    """How many times it has been written in place."""
    return int(private.member(tensor, "_version"))


class Collector:
    """Names each value that it is offered, and keeps those that match."""

    def __init__(
        self,
        model: nn.Module | None,
        patterns: Sequence[str],
        *,
        gradients: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        if not isinstance(model, nn.Module | None) or not all(isinstance(p, str) for p in patterns):
            raise GlassrunError(
                'Expected a module (or None) and then patterns, as in capture(model, "a", "b.*"), '
                f"but found a {type(model).__name__} and {patterns!r}."
            )
        paths = {} if model is None else module_paths(model)
        self.modules = [m for m in paths if not isinstance(m, torch.jit.ScriptModule)]
        self.paths = {id(module): paths[module] for module in self.modules}
        self.patterns = patterns
        self.wants_gradients = gradients
        self.max_bytes = max_bytes
        self.seen = Capture()
        self.seen._module_paths = set(self.paths.values()) - {""}
        self.offers: Counter[str] = Counter()  # kept or not
        self.outlines: dict[str, Any] = {}  # of each name's first value
        self._bytes: Counter[str] = Counter()
        self._total_bytes = 0
        # By the id of a copy, where its gradient belongs: an index into the name's list.
        self._places: dict[int, int] = {}
        self._gradients: dict[int, Tensor] = {}
        self._traced_copies: dict[str, list[Tensor]] = defaultdict(list)
        self._cleanup = ExitStack()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with self._cleanup, listening(self, self.modules):
            yield

    def check_patterns(self) -> None:
        names = self.offers.keys() | self.seen._module_paths
        for pattern in self.patterns:
            matches = sorted(name for name in names if fnmatchcase(name, pattern))
            if not matches:
                endings = sorted(name for name in names if fnmatchcase(name, f"*.{pattern}"))
                raise unknown_name("probe or module", pattern, endings or names)
            # No error, since an expert may be idle for one batch.
            if pattern != "*" and self.offers.keys().isdisjoint(matches):
                warn(
                    f"{pattern!r} captured nothing: the module {matches[0]!r} exists, but was "
                    "never called. Name the module that uses its weights, or for a container, "
                    f"its members ('{matches[0]}.*')."
                )

    def wants(self, scope: int, name: str) -> bool:
        """With no patterns it keeps nothing, and lists all that there is."""
        name = self._full_name(scope, name)
        return not self.patterns or any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def receive(self, scope: int, name: str, value: Any, *, traced: bool) -> None:
        name = self._full_name(scope, name)
        if not name:
            return
        self.offers[name] += 1
        if name not in self.outlines:
            self.outlines[name] = map_tensors(_outline, value)
        if not any(fnmatchcase(name, pattern) for pattern in self.patterns):
            return

        values = self.seen.setdefault(name, [])

        def keep(tensor: Tensor) -> Tensor:
            copy = self._copy(name, tensor)
            if self.wants_gradients:
                self._places[id(copy)] = len(values)
                if traced:
                    self._traced_copies[name].append(copy)
                elif tensor.requires_grad and not tensor.is_nested:
                    self._hook_gradient(name, tensor, copy)
            return copy

        values.append(map_tensors(keep, value))
        if self.wants_gradients:
            self.seen.gradients.setdefault(name, []).append(map_tensors(lambda _: None, value))

    def receive_gradient(self, scope: int, name: str, value: Tensor, gradient: Tensor) -> None:
        """Give a gradient from traced code to the copy nearest to `value`, the latest of equals.

        Recomputed code cannot tell which iteration it repeats, and may round differently.
        """
        name = self._full_name(scope, name)
        nearest, least = None, float("inf")
        for copy in reversed(self._traced_copies[name]):
            if id(copy) not in self._gradients and copy.shape == value.shape:
                distance = float((copy - value).nan_to_num().abs().sum())
                if nearest is None or distance < least:
                    nearest, least = copy, distance
                if distance == 0:
                    break
        if nearest is not None:
            self._keep_gradient(name, nearest, gradient)

    def _full_name(self, scope: int, name: str) -> str:
        return ".".join(filter(None, [self.paths.get(scope), name]))

    def _hook_gradient(self, name: str, tensor: Tensor, copy: Tensor) -> None:
        def keep(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._keep_gradient(name, copy, gradient.reshape(copy.shape))

        handle = tensor.register_hook(keep)
        if tensor.is_leaf:  # it outlives the capture
            self._cleanup.callback(handle.remove)
        # An in-place write drops a view's hooks, and many layers return a view of a fresh tensor.
        base, version = private.member(tensor, "_base"), _version(tensor)
        if base is None or base.is_leaf or base.numel() != tensor.numel():
            return
        if tensor.is_contiguous() and base.is_contiguous():
            alias = base.detach()  # shares the version counter, and makes no reference cycle
            base.register_hook(lambda grad: keep(grad) if _version(alias) > version else None)

    def _keep_gradient(self, name: str, copy: Tensor, gradient: Tensor) -> None:
        if id(copy) not in self._gradients:
            self._gradients[id(copy)] = self._copy(name, gradient)
            place = self._places[id(copy)]
            self.seen.gradients[name][place] = map_tensors(
                lambda tensor: self._gradients.get(id(tensor)), self.seen[name][place]
            )

    def _copy(self, name: str, tensor: Tensor) -> Tensor:
        tensor = torch.func.debug_unwrap(tensor)  # the tensors of vmap must not outlive it
        if tensor.is_nested:  # PyTorch's encoder drops the padding on its way through the layers.
            tensor = torch.nested.to_padded_tensor(tensor, 0)
        size = tensor.numel() * tensor.element_size()
        self._bytes[name] += size
        self._total_bytes += size
        if self._total_bytes > self.max_bytes:
            largest = self._bytes.most_common(3)
            raise GlassrunError(
                f"The capture has passed its limit of {self.max_bytes:,} bytes. The largest are "
                f"{', '.join(f'{name} ({size:,})' for name, size in largest)}. "
                "Use narrower patterns, a smaller batch or fewer steps, or raise max_bytes."
            )
        return tensor.detach().clone()
