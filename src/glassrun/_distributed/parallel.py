"""Runs a model and its loss together: plain, compiled, under DDP or under FSDP2."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from glassrun._distributed.processes import Processes
from glassrun._torch.devices import device_of

Loss = Callable[[Any, Any], Any]
Parallel = Literal["ddp", "fsdp"]


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes a second, and there can be none until something has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole_tensor(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole.cpu()


def placed_like(tensor: Tensor, like: Any) -> Tensor:
    """A copy of `tensor`, or of this process's shard of it where `like` is sharded."""
    if not is_sharded(like) or tensor.shape != like.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).clone()


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self.loss = functools.partial(loss, model)

    def forward(self, batch: Any) -> Any:
        result = self.loss(batch)
        # DDP and FSDP2 look for the tensors to hook among the outputs, and do not know a Mean.
        loss = result.get("loss") if hasattr(result, "get") else result
        return result, getattr(loss, "total", loss)


class Forward:
    """Calls `loss(model, batch)`. The loss always gets the user's own module."""

    def __init__(
        self, model: nn.Module, loss: Loss, processes: Processes, parallel: Parallel, compile: bool
    ) -> None:
        self.model, self.loss, self.processes = model, loss, processes
        self.sharded = processes.size > 1 and parallel == "fsdp"
        self._shards: list[Any] = []
        self._lent: list[tuple[Tensor, Tensor]] = []
        self._joint: Any = None
        if processes.size > 1 or compile:
            self._joint = _WithLoss(model, loss)
        if processes.size > 1:
            self._broadcast([*model.parameters(), *model.buffers()])
        if compile:
            self._joint.compile()
        if self.sharded:
            self._shard()
        elif processes.size > 1:
            # Looking for unused weights also fixes DDP's buckets, which it would otherwise
            # rearrange after a first step, summing differently after a resume. It complains if
            # it finds none, so it gets one.
            self._joint.unused = nn.Parameter(torch.zeros(1, device=device_of(model)))
            self._joint = nn.parallel.DistributedDataParallel(
                self._joint, init_sync=False, find_unused_parameters=True
            )

    def __call__(self, batch: Any) -> Any:
        return self.loss(self.model, batch) if self._joint is None else self._joint(batch)[0]

    def eagerly(self, batch: Any) -> Any:
        """Without the compiler or DDP, so that each operation can be watched."""
        with torch.compiler.set_stance("force_eager"):
            return self(batch) if self.sharded else self.loss(self.model, batch)

    def accumulating(self) -> AbstractContextManager[Any]:
        """For every micro-batch but the last. FSDP2 reduces each one, to stay sharded."""
        ddp = self.processes.size > 1 and not self.sharded
        return self._joint.no_sync() if ddp else nullcontext()

    def share_buffers(self) -> None:
        """Give every process the first one's buffers, which are the ones that are saved."""
        self._broadcast(list(self.model.buffers()))

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Under FSDP2, the whole weights on every process, so that hooks see a plain module."""
        self.unshard()
        try:
            yield
        finally:
            self.reshard()

    def unshard(self) -> None:
        for block in self._shards:
            block.unshard()
            block.set_reshard_after_forward(False, recurse=False)
        # FSDP2 frees its memory by resizing it, which fails once a hook has called .numpy() on it.
        for weight in self.model.parameters() if self.sharded else ():
            gathered, weight.data = weight.data, weight.data.clone()
            gathered.untyped_storage().resize_(0)
            self._lent.append((weight, gathered))

    def reshard(self) -> None:
        while self._lent:
            weight, gathered = self._lent.pop()
            weight.data = gathered
        for block in self._shards:
            block.reshard()
            block.set_reshard_after_forward(block is not self._joint, recurse=False)

    def _broadcast(self, tensors: list[Tensor]) -> None:
        if tensors:
            detached = [tensor.detach() for tensor in tensors]
            dist._broadcast_coalesced(dist.group.WORLD, detached, 1 << 27, 0)  # type: ignore[arg-type]

    def _shard(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        device_type = next(self.model.parameters()).device.type
        mesh = init_device_mesh(device_type, (self.processes.size,))
        for weight in self.model.parameters():
            weight.data = weight.data.contiguous()
        for block in (*_blocks(self.model), self._joint):
            fully_shard(block, mesh=mesh)
            self._shards.append(block)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost layer lists, which are gathered one at a time.

    A block that shares a weight with another part of the model stays with the root.
    """
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential)
            callable_child = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            weights = list(child.parameters())
            if listed and callable_child and all(uses.count(id(one)) == 1 for one in weights):
                yield from [child] if weights else []
            else:
                yield from within(child)

    return within(model)
