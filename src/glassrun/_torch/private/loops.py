"""The places inside PyTorch at which a script's loop can be watched, and that have no hook."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.nn.modules import batchnorm, dropout, module
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import fetch

LoaderIterator: Any = dataloader._BaseDataLoaderIter
NEXT_KEYS, NEXT_EPOCH, WORKERS_SEED = "_next_index", "_reset", "_base_seed"
IndexedFetcher: Any = fetch._MapDatasetFetcher
BatchNorm, Dropout = batchnorm._BatchNorm, dropout._DropoutNd


def new_iterator(loader: DataLoader[Any]) -> Any:
    """With workers of its own, even if the loader keeps some."""
    return loader._get_iterator()


def index_sampler(iterator: Any) -> Any:
    """It gives the keys of each batch. An iterator may outlive its loader."""
    return iterator._index_sampler


def has_workers(iterator: Any) -> bool:
    return bool(iterator._num_workers)


def set_global_forward_hook(key: str, hook: Callable[..., Any] | None) -> None:
    """A public hook has a new key each time, for which compiled code would be compiled again."""
    hooks: Any = module._global_forward_pre_hooks
    if hook:
        hooks[key] = hook
    else:
        hooks.pop(key, None)


def version_of(tensor: Any) -> int:
    """It counts the changes in place, but for those through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def targets_near(node: Any) -> list[Any]:
    """What the criteria at the end of a graph have kept of the labels."""
    nodes, targets = [node], []
    for one in nodes:
        if (saved := getattr(one, "_raw_saved_target", None)) is not None:
            # Under checkpointing, reading it would take the forward pass again.
            targets += [] if getattr(saved, "unpack_hook", None) else [one._saved_target]
        elif one is not None and len(nodes) < 6:
            nodes += [earlier for earlier, _ in one.next_functions]
    return targets


def break_graph() -> None:
    torch._dynamo.graph_break()


def is_flattened(weight: Any) -> bool:
    """Whether the first FSDP has made it a part of one long, sharded tensor."""
    return hasattr(weight, "_is_flat_param") or hasattr(weight, "_fsdp_flattened")


def start_scaler_afresh(scaler: Any, replace: Callable[[Any, str, Any], None]) -> None:
    """It refuses a second `step` before `update`, and a rehearsal never gets to that."""
    states = scaler._per_optimizer_states
    replace(scaler, "_per_optimizer_states", type(states)(states.default_factory))


def shared_store() -> Any:
    """Where the processes can leave each other notes, with no collective to keep in step."""
    return distributed_c10d._get_default_store()
