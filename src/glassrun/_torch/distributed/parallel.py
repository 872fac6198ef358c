"""Runs a model and a loss together: plain or compiled, whole or sharded by FSDP2."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from glassrun._torch.distributed import Parallel
from glassrun._torch.distributed.blocks import blocks_of
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.private import fsdp


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[[Any, Any], Any], batch: Any) -> Any:
        result = loss(self.model, batch)
        # FSDP2 looks for the tensors to hook among the outputs, and does not know a Mean.
        value = result.get("loss") if hasattr(result, "get") else result
        return result, getattr(value, "total", value)


def _nothing(model: nn.Module, batch: None) -> None:
    pass


class Forward:
    """Calls `loss(model, batch)`. The loss always gets the user's own module."""

    def __init__(
        self, model: nn.Module, processes: Processes, parallel: Parallel, compile: bool
    ) -> None:
        self.model, self.processes = model, processes
        self.sharded = processes.size > 1 and parallel == "fsdp"
        self.compiled = compile
        self._joint: Any = _WithLoss(model)
        self._blocks: list[Any] = []
        self._unsharded: ExitStack | None = None
        self._undecided = False
        self._optimizers: Sequence[Optimizer] = ()
        if compile:
            self._joint.compile()

    def __call__(self, loss: Callable[[Any, Any], Any], batch: Any) -> Any:
        plain = not (self.sharded or self.compiled)
        return loss(self.model, batch) if plain else self._joint(loss, batch)[0]

    def shard(self, device: torch.device) -> None:
        """Each block goes to the device and is cut up before the next one does."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (self.processes.size,))
        for weight in self.model.parameters():
            weight.data = weight.data.contiguous()
        for block in (*blocks_of(self.model), self._joint):
            fully_shard(block, mesh=mesh)
            self._blocks.append(block)
        # FSDP2's own guess follows the passes that it saw, and a hook may run one on one process.
        for before, block in itertools.pairwise([self._joint, *self._blocks[:-1]]):
            block.set_modules_to_backward_prefetch([before])

    def reshard(self) -> None:
        """After a pass that was cut short, let go of whatever it had gathered."""
        for block in self._blocks:
            block.reshard()

    @contextmanager
    def gathering_on_demand(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Around a hook: the whole weights on every process, once any of them asks by `gather`.

        What the hook changes is kept: values, what is frozen, and whatever it does to `optimizers`.
        """
        if not self.sharded:
            yield
            return
        self._undecided, self._optimizers = True, optimizers
        try:
            with self.model.register_forward_pre_hook(lambda *_: self.gather()):
                yield
            self._decide(wanted=False)
        finally:
            self._undecided = False
            self._restore_shards()

    def gather(self) -> None:
        self._decide(wanted=True)

    @contextmanager
    def as_shards(self) -> Iterator[None]:
        """Within a hook, work on the shards, and then gather them again."""
        self.gather()
        gathered = self._unsharded is not None
        self._restore_shards()
        try:
            yield
        finally:
            if gathered:
                self._unshard()

    def _decide(self, wanted: bool) -> None:
        """Each process comes here once in a hook, so one may look at the model alone."""
        if self._undecided:
            self._undecided = False
            if self.processes.any([wanted])[0]:
                self._unshard()

    def _unshard(self) -> None:
        # FSDP2 takes the first module that is called for the root, and a hook may come first.
        with torch.no_grad():
            self._joint(_nothing, None)
        self.reshard()
        self._unsharded = ExitStack()
        self._unsharded.enter_context(fsdp.unsharded(self._joint, self._blocks, self._optimizers))

    def _restore_shards(self) -> None:
        if unsharded := self._unsharded:
            self._unsharded = None
            unsharded.close()
