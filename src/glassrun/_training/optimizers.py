"""A run's optimizers as one: their schedule, and their state by parameter name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from glassrun._distributed.parallel import placed_like
from glassrun._runs.tensor_files import TreePath
from glassrun._runs.weights import plain_name
from glassrun._util.errors import GlassrunError, log


class Optimizers:
    def __init__(self, built: Any, model: nn.Module, schedule: Callable[[int], float] | None):
        several = isinstance(built, list | tuple | Mapping)
        self.all: list[Optimizer] = (
            list(built.values() if isinstance(built, Mapping) else built) if several else [built]
        )
        if not self.all or not all(isinstance(one, Optimizer) for one in self.all):
            raise GlassrunError(
                f"`optimizer` must return an optimizer or a list of them, and returned {built!r}."
            )
        if any(isinstance(one, LBFGS) for one in self.all):
            raise GlassrunError(
                "LBFGS evaluates the loss many times a step. Use a loop of your own."
            )
        self.schedule = schedule
        self.groups = [group for one in self.all for group in one.param_groups]
        self.initial = [_options(group) for group in self.groups]
        names = {id(weight): plain_name(name) for name, weight in model.named_parameters()}
        self._weights = {
            names.get(id(weight), f"#{position}"): weight
            for position, weight in enumerate(self.weights())
        }
        self._names = names | {id(weight): name for name, weight in self._weights.items()}
        # Trained weights that are not the model's, such as a loss's own, are saved from here.
        self.outside = {name: one for name, one in self._weights.items() if id(one) not in names}
        if not self._weights.keys() & names.values():
            raise GlassrunError(
                "The optimizer holds none of the model's parameters. Build it from the model that "
                "it is given: optimizer=lambda model: torch.optim.AdamW(model.parameters())."
            )

    def weights(self) -> Iterator[Tensor]:
        return (weight for group in self.groups for weight in group["params"])

    def set_rates(self, step: int) -> None:
        if self.schedule is not None:
            factor = self.schedule(step)
            for group, initial in zip(self.groups, self.initial, strict=True):
                group["lr"] = initial["lr"] * factor

    def step(self) -> None:
        for optimizer in self.all:
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        state = {
            self._names[id(weight)]: values
            for one in self.all
            for weight, values in one.state.items()
        }
        groups = [*map(_options, self.groups)]
        return {"state": state, "groups": groups, "initial": self.initial, "outside": self.outside}

    def place(self, path: TreePath, tensor: Tensor) -> Tensor:
        """Shard a saved tensor as its parameter is sharded."""
        return placed_like(tensor, self._weights.get(path[1]) if path[0] == "state" else None)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Options that the user has changed since take effect. The rest are as they were saved."""
        if len(saved["groups"]) != len(self.groups):
            raise GlassrunError(
                f"The run has {len(saved['groups'])} parameter groups, and the optimizer now has "
                f"{len(self.groups)}. Start a new run from this one with warm_start."
            )
        changes = set()
        for group, then, now, last in zip(
            self.groups, saved["initial"], self.initial, saved["groups"], strict=True
        ):
            changed = [name for name in now.keys() & then.keys() if now[name] != then[name]]
            group.update({name: value for name, value in last.items() if name not in changed})
            changes |= {(name, str(then[name]), str(now[name])) for name in changed}
        for name, old, new in sorted(changes):
            label = "learning rate" if name == "lr" else name
            log.info(f"The optimizer's {label} changes from {old} to {new}.")
        for name in self.outside.keys() & saved["outside"].keys():
            self.outside[name].detach().copy_(saved["outside"][name])
        for optimizer in self.all:
            names = [
                self._names[id(w)] for group in optimizer.param_groups for w in group["params"]
            ]
            state = {i: saved["state"][n] for i, n in enumerate(names) if n in saved["state"]}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        self.groups = [group for one in self.all for group in one.param_groups]


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings. What cannot be saved, the optimizer function supplies again."""
    plain = (bool, int, float, str, tuple, type(None))
    return {
        name: value.item() if isinstance(value, Tensor) else value
        for name, value in group.items()
        if isinstance(value, plain) or (isinstance(value, Tensor) and value.ndim == 0)
    }
