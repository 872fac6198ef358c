"""Which parts of a model train in training mode."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from glassrun._torch.modules import Modes, method_replaced, modes_of, named_modules, set_modes
from glassrun._util.errors import log


def enter_training(model: nn.Module, trained: Collection[int]) -> None:
    """An outermost part that arrives in evaluation mode stays so, if none of its weights trains."""

    def resting(module: nn.Module) -> Iterator[nn.Module]:
        if module.training:
            for child in module.children():
                yield from resting(child)
        elif not any(id(weight) in trained for weight in module.parameters()):
            yield module

    kept = [mode for part in resting(model) for mode in modes_of(part)]
    norms = {k: m for k, m in named_modules(model).items() if _is_norm(m) and not m.training}
    model.train()
    set_modes(kept)
    if woken := [path for path, module in norms.items() if module.training]:
        log.info(
            f"{len(woken)} batch norms, such as {woken[0]!r}, arrived in evaluation mode and now "
            "train, because weights around them do. To keep one as it is, freeze it, and call "
            "eval() on it after train() on the model."
        )


def _is_norm(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


class WholeModelMode:
    """Makes `model.eval()` last until `model.train()`, or to the end of the hook that called it.

    Either way each part gets back the mode that it had, as a frozen batch norm must.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self._train = model, model.train
        self._before: Modes = []

    @contextmanager
    def watched(self) -> Iterator[None]:
        with method_replaced(self.model, "train", self._switch):
            yield

    def settle(self) -> None:
        if self._before and not self.model.training:
            self._switch(True)
        self._before = []

    def _switch(self, mode: bool = True) -> nn.Module:
        was_training = self.model.training
        if was_training and not mode:
            self._before = modes_of(self.model)
        self._train(mode)
        if mode and not was_training:
            set_modes(self._before)
        return self.model
