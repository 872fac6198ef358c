"""The user's program, set up for experiments that each start from the same state."""

import functools
import math
import time
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from glassrun._checks import batches, watchers
from glassrun._checks.batches import Sample, copied, features_of, picked, rows_in
from glassrun._checks.comparisons import Comparison, comparisons_in, keep_operands
from glassrun._checks.graph import Graph, Node, Watcher
from glassrun._checks.report import NotRun
from glassrun._core.batch import Batch
from glassrun._core.losses import read_loss
from glassrun._core.metrics import Mean
from glassrun._core.program import Program
from glassrun._core.snapshot import Snapshot
from glassrun._torch.clock import clock
from glassrun._torch.devices import Precision, autocast
from glassrun._torch.modules import named_modules, named_weights
from glassrun._torch.seeding import seed_globals

T = TypeVar("T")


class once(Generic[T]):
    """A cached property that also remembers a failure, which may have been slow."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._key = compute, f"_{compute.__name__}"

    def __get__(self, owner: Any, _: object = None) -> T:
        if self._key not in vars(owner):
            try:
                vars(owner)[self._key] = self._compute(owner)
            except Exception as error:
                vars(owner)[self._key] = error
        if isinstance(found := vars(owner)[self._key], Exception):
            raise found
        return found  # type: ignore[no-any-return]


@dataclass(repr=False)
class Pass:
    """One call of the loss. `used` are the nodes that its value depends on, in their order."""

    graph: Graph
    loss: float
    end: Node
    used: dict[Node, None]
    children: dict[Node, list[Node]]
    comparisons: list[Comparison]
    rows: int
    has_gradient: bool
    gradients: dict[Tensor, float] = field(default_factory=dict)  # Their norms

    def having(self, fact: str) -> list[Node]:
        return [node for node in self.used if fact in node.facts]

    @property
    def main(self) -> Comparison:
        if not self.comparisons:
            raise NotRun("the loss compares no prediction with a target from the batch")
        return self.comparisons[0]

    @property
    def inputs(self) -> frozenset[str]:
        """The names of the features that the model reads."""
        entries = self.having("entry")
        found = frozenset().union(*(node.features for node in entries))
        return found or (self.comparisons[0].predicted if self.comparisons else self.end).features


@dataclass(kw_only=True, eq=False, repr=False)
class Lab:
    """Runs the experiments, and keeps the results that several checks given."""

    program: Program
    original: Snapshot
    eval_data: Iterable[Any] | None
    is_bare: bool
    knows_optimizer: bool
    processes: int
    deadline: float
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        program = self.program
        self.model, self.device, self.setup = program.model, program.device, program.setup

    def prepare(self) -> None:
        """Take the snapshot that every experiment starts from."""
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            _call_users_code(self.program, self.as_batch(self.batch))
        self.modules = named_modules(self.model)
        self.weights = {k: w for k, w in named_weights(self.model).items() if w.requires_grad}
        self.start = Snapshot(self.original)
        objects = {"model": self.model} | self.program.objects()
        self.start.add_reachable({k: one for k, one in objects.items() if k != "data"})
        if self.setup.custom_update:  # A rule may write to any weight at any step.
            self.start.before_writes_to(self.model.parameters())

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for one in self.program.optimizers for group in one.param_groups]

    @property
    def optimized(self) -> list[Tensor]:
        return [weight for group in self.groups for weight in group["params"]]

    def module_of(self, node: Node) -> nn.Module | None:
        return None if node.module is None else self.modules.get(node.module)

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise NotRun("the time was up; `glassrun check` has no limit")

    def reset(self, awake: bool = False) -> None:
        """`awake` fills weights that start at zero, which would hide what lies behind them."""
        self.check_time()
        self.start.restore()
        clock.set(1)
        self.model.zero_grad()
        generator = torch.Generator().manual_seed(0)
        for weight in self._zeros if awake else ():
            noise = torch.randn(weight.shape, generator=generator)
            weight.detach().copy_(noise * 0.5 / max(25, math.prod(weight.shape[1:])) ** 0.5)

    def as_batch(self, batch: Any) -> Batch:
        return Batch(copied(batch, self.device), rows_in(batch), rows_in(batch))

    def observe(
        self,
        batch: Any,
        *,
        training: bool = False,
        awake: bool = True,
        reset: bool = True,
        seed: int = 0,
        backward: bool = False,
        watch: Collection[Watcher] = (),
        precision: Precision | None = None,
    ) -> Pass:
        """Call the loss on a copy of `batch`, and watch every operation."""
        precision = precision or self.precision
        if reset:
            self.reset(awake)
        if not training:
            self.model.eval()
        given = self.as_batch(batch)
        paths = {id(module): path for path, module in self.modules.items()}
        watching = [watchers.settings, keep_operands, *watch]
        graph = Graph(paths, features_of(given.data), watching, self.start.before_write)
        seed_globals(seed, self.device)
        with autocast(precision, self.device), graph.recording():
            result = _call_users_code(self.program, given)
        value, metrics = read_loss(result, given.rows, only_means=True)
        total: Any = value.total if isinstance(value, Mean) else value
        del result
        end = graph.node_of(total)
        needed = end.ancestors()
        used = {node: None for node in graph.nodes if node in needed}
        children: dict[Node, list[Node]] = {}
        for node in used:
            for parent in node.parents:
                children.setdefault(parent, []).append(node)
        found = comparisons_in(graph, used, children)
        loss = float(metrics["loss"].compute())  # type: ignore[arg-type]
        seen = Pass(graph, loss, end, used, children, found, given.rows, total.requires_grad)
        for weight in graph.weights:  # The loss may reach weights in ways that no walk follows.
            self.original.add_reachable({"?": weight})
        if backward and total.requires_grad:
            total.backward()
            known = (weight for weight in graph.weights if weight.grad is not None)
            seen.gradients = {w: float(w.grad.float().norm()) for w in known}  # type: ignore[union-attr]
        return seen

    def backward(self, batch: Any, parts: int = 1) -> float:
        """Add the gradients of a batch, taken in that many parts, and return its loss."""
        whole, loss = self.as_batch(batch), Mean(0, 0)
        for part in whole.split(min(parts, whole.rows)):
            with autocast(self.precision, self.device):
                value, metrics = read_loss(self.program.loss(part), part.rows, only_means=True)
            total: Any = value.total if isinstance(value, Mean) else value.float() * part.rows
            total.backward()
            loss = loss.merge(metrics["loss"])  # type: ignore[arg-type]
        for gradient in (w.grad for w in self.weights.values() if w.grad is not None):
            gradient /= float(loss.count) or 1
        return float(loss.compute())

    @property
    def precision(self) -> Precision:
        """Experiments are more exact without autocast, where the program allows that."""
        return self.setup.precision if self.has_halves else "float32"

    @once
    def has_halves(self) -> bool:
        """Whether even the experiments must compute in 16 bits."""
        if any(w.is_floating_point() and w.itemsize < 4 for w in self.model.parameters()):
            return True
        return self.has_autocast and self.failure_in("float32") is not None

    @property
    def has_autocast(self) -> bool:
        return self.setup.precision in ("bfloat16", "float16")

    def failure_in(self, precision: Precision) -> Exception | None:
        """What the loss raises on the first batch, if anything."""
        try:
            self.observe(self.batch, training=True, awake=False, precision=precision)
        except NotRun:
            raise
        except Exception as error:
            return error
        return None

    @once
    def sample(self) -> Sample:
        return self._read(batches.training_batches(self.setup.data, self.setup.seed, self.device))

    @once
    def second_sample(self) -> Sample:
        """The same data in another order, as in a later epoch."""
        if not self.can_read_again:
            raise NotRun("the data cannot be read a second time")
        seed = self.setup.seed + 1
        return self._read(batches.training_batches(self.setup.data, seed, self.device))

    @property
    def can_read_again(self) -> bool:
        return not any(path.startswith("data") for path in self.original.iterators())

    @once
    def eval_sample(self) -> Sample:
        if self.eval_data is None:
            raise NotRun("there is no evaluation data")
        return self._read(batches.evaluation_batches(self.eval_data, self.device))

    @property
    def batch(self) -> Any:
        return self.sample.batches[0]

    @once
    def first(self) -> Pass:
        """The first batch, as training meets it."""
        looks = [watchers.activations]
        return self.observe(self.batch, training=True, awake=False, backward=True, watch=looks)

    @once
    def awake(self) -> Pass:
        """The same, with no weight at zero."""
        return self.observe(self.batch, training=True, backward=True)

    @once
    def evaluated(self) -> Pass:
        return self.observe(self.batch)

    @once
    def seen(self) -> list[Pass]:
        """Passes over a few hundred rows, to learn what the model is given and asked for."""
        return [self.first, *self._glances(self.sample.batches[1:], True, self.first.rows)]

    @once
    def seen_in_evaluation(self) -> list[Pass]:
        return self._glances(self.eval_sample.batches, False, 0)

    @once
    def steps(self) -> int:
        """How long a trial is. It goes by the work, since a clock would give varying results."""
        nodes = self.first.graph.nodes
        work = sum(300_000 + one.facts.get("work", 0) + 20 * math.prod(one.shape) for one in nodes)
        return min(max(16, min(100, int(6e9 / work))), max(4, self.setup.steps or 100))

    @once
    def has_rows(self) -> bool:
        """Whether the first axis of every feature that counts runs over the examples."""
        tensors = features_of(self.batch)
        read = [tensors[name] for name in self.first.end.features if tensors[name].ndim]
        if not read or any(len(one) != self.first.rows for one in read):
            return False
        # With time first, the targets of a sequence are its next rows.
        for comparison, one in ((c, t) for c in self.first.comparisons for t in read):
            later, target = one[1:].flatten(), comparison.target.flatten().cpu()
            fits = one.ndim > 1 and len(later) <= len(target) <= one.numel()
            if fits and len(later) and torch.equal(later.float(), target[: len(later)].float()):
                return False
        return True

    def need_rows(self) -> None:
        if not self.has_rows:
            raise NotRun("the batch's first axis does not run over its examples")

    @once
    def repeats(self) -> bool:
        """Whether a pass gives the same twice. If not, a change to its batch proves nothing."""
        losses = [self.observe(self.few).loss for _ in range(2)]
        return math.isclose(*losses, rel_tol=1e-9 if self.device.type == "cpu" else 1e-6)

    def need_repeats(self) -> None:
        if not self.repeats:
            raise NotRun("the loss differs from call to call, even with one seed")

    @once
    def few(self) -> Any:
        """A small batch, of a size that no other axis can be mistaken for."""
        self.need_rows()
        shapes = [w.shape for w in self.model.parameters()]
        shapes += [one.shape[1:] for one in features_of(self.batch).values()]
        sizes = {size for shape in shapes for size in shape}
        sizes |= {size - 1 for one in features_of(self.batch).values() for size in one.shape[1:2]}
        clear = (p for p in (5, 7, 11, 13) if all(size % p for size in sizes if size))
        count = next(clear, 7)
        if count >= self.first.rows:
            return self.batch
        few = picked(self.batch, [n * self.first.rows // count for n in range(count)])
        try:
            self.observe(few)
        except NotRun:
            raise
        except Exception:  # The program knows its batch size.
            return self.batch
        return few

    @functools.cached_property
    def _zeros(self) -> list[Tensor]:
        return [w for w in self.weights.values() if w.numel() and not self.start.value_of(w).any()]

    def _read(self, stream: Generator[Any]) -> Sample:
        with closing(stream):
            sample = batches.read_sample(stream, arrays_as_tensors=not self.is_bare)
        if not sample.batches:
            raise ValueError("The data yields no batches.")
        return sample

    def _glances(self, some: list[Any], training: bool, rows: int) -> list[Pass]:
        passes = []
        for batch in some[: max(4, self.steps // 6)]:
            if rows < 512:
                passes.append(self.observe(batch, training=training, awake=False, seed=rows))
                rows += passes[-1].rows
        return passes


def _call_users_code(program: Program, batch: Batch) -> Any:
    """The search for a source line stops at this function."""
    with torch.enable_grad():
        return program.loss(batch)
