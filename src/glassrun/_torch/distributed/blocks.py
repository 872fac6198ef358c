"""The blocks of a model, which are sharded, initialised and recomputed one at a time."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from glassrun._torch.modules import buffers_preserved, method_replaced
from glassrun._util.errors import GlassrunError


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost layer lists that hold weights, and share none."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential)
            callable_child = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            weights = list(child.parameters())
            if listed and callable_child and all(uses[id(one)] == 1 for one in weights):
                yield from [child] if weights else []
            else:
                yield from within(child)

    return list(within(model))


@contextmanager
def activations_recomputed(model: nn.Module) -> Iterator[None]:
    """Keep only each block's input, and run the block again in the backward pass."""
    if not (blocks := blocks_of(model)):
        raise GlassrunError(
            "`recompute` works on the members of an nn.ModuleList or nn.Sequential, and the "
            "model has none."
        )
    with ExitStack() as replaced:
        for block in blocks:
            forward = functools.partial(_checkpointed, block, block.forward)
            replaced.enter_context(method_replaced(block, "forward", forward))
        yield


def _checkpointed(block: nn.Module, forward: Any, /, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    run = functools.partial(forward, **options)
    if torch.compiler.is_compiling():  # The compiler applies a change to a buffer only once.
        return checkpoint(run, *arguments, use_reentrant=False)
    return checkpoint(
        run,
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), buffers_preserved(block)),
    )
