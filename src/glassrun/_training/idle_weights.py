"""Says which weights a run's first steps leave untrained."""

from glassrun._torch.modules import named_weights
from glassrun._training.state import TrainState
from glassrun._util.errors import log

# An expert, or the second network of an update rule, may wait some steps for its turn.
_STEPS = 20


class IdleWeights:
    """Call `look` after each step, and `close` at the end, in case that comes early."""

    def __init__(self, state: TrainState) -> None:
        self._state, self._steps = state, 0
        self._waiting = {k: w for k, w in named_weights(state.model).items() if w.requires_grad}
        self._outside: list[str] = []
        self._seen = state.number

    def look(self) -> None:
        if not self._waiting or self._seen == self._state.number:
            return
        self._seen, self._steps = self._state.number, self._steps + 1
        optimized = set(self._state.optimizers.weights())
        for name in [name for name, weight in self._waiting.items() if weight.grad is not None]:
            if self._waiting.pop(name) not in optimized:
                self._outside.append(name)
        if self._steps == _STEPS or not self._waiting:
            self.close()

    def close(self) -> None:
        optimized = set(self._state.optimizers.weights())
        idle = [k for k, w in self._waiting.items() if w.requires_grad and w in optimized]
        if self._outside:
            log.warning(
                f"{_some(self._outside)} get a gradient but are not in any optimizer. Give them "
                "to one, or freeze them with requires_grad_(False)."
            )
        if idle and self._steps:
            log.warning(
                f"{_some(idle)} got no gradient in the first {self._steps} steps: they are unused, "
                "or cut off from the loss. glassrun's check says where."
            )
        self._waiting, self._outside = {}, []


def _some(names: list[str]) -> str:
    return f"The weights {names[:4]}" + f" and {len(names) - 4} more" * (len(names) > 4)
