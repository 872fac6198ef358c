"""A run's optimizers as one: their rates, and their groups and state by parameter name."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from glassrun._core.program import with_inner
from glassrun._util.errors import GlassrunError, log, unknown_name

Name = str | int | None
Group = dict[str, Any]


def by_name(built: Any) -> dict[Any, Any]:
    """What a function gave as one, a list or a dict, as a dict."""
    if isinstance(built, Mapping):
        return dict(built)
    return dict(enumerate(built if isinstance(built, list | tuple) else [built]))


class Optimizers:
    """A group's `lr` is the user's own. The schedule scales it only while the optimizer steps."""

    def __init__(
        self,
        built: Any,
        named_weights: Callable[[], Mapping[str, Tensor]],
        schedule: Callable[[int], float] | None,
    ) -> None:
        self.named: dict[Any, Optimizer] = by_name(built)
        self.all = list(self.named.values())
        if not self.all or not all(isinstance(one, Optimizer) for one in self.all):
            raise GlassrunError(
                "`optimizer` must return an optimizer, or a list or dict of them, and returned "
                f"{built!r}. A scheduler has an option of its own, `scheduler`."
            )
        self.shown = MappingProxyType(self.named) if isinstance(built, Mapping) else tuple(self.all)
        self.holders = with_inner(self.all)
        self.schedule, self._named_weights = schedule, named_weights
        self.need_closures = [one for one in self.all if _needs_closure(one)]
        own = set(map(id, named_weights().values()))
        # Trained weights that are not the model's, such as a loss's own, are saved from here.
        self.outside = {f"#{n}": w for n, w in enumerate(self.weights()) if id(w) not in own}
        if len(self.outside) == len(list(self.weights())):
            raise GlassrunError(
                "The optimizer holds none of the model's parameters. Build it from the model that "
                "it is given: optimizer=lambda model: torch.optim.AdamW(model.parameters())."
            )
        self.note_initial()

    def note_initial(self) -> None:
        """Again once a scheduler is built, since some keep their settings in the groups."""
        self.initial = self._layout()

    def chosen(self, name: Name) -> list[Optimizer]:
        if name is None:
            return self.all
        if name not in self.named:
            raise unknown_name("optimizer", str(name), map(str, self.named))
        return [self.named[name]]

    def groups(self, name: Name = None) -> list[Group]:
        return [group for one in self.chosen(name) for group in one.param_groups]

    def weights(self, name: Name = None) -> Iterator[Tensor]:
        return (weight for group in self.groups(name) for weight in group["params"])

    def factor(self, number: int) -> float:
        return 1.0 if self.schedule is None else self.schedule(number - 1)

    def rates(self, number: int) -> list[Any]:
        factor = self.factor(number)
        return [(g.get("lr") or 0.0) * factor for one in self.all for g in one.param_groups]

    def step(self, optimizer: Optimizer, number: int, closure: Callable[[], Any] | None) -> None:
        if self.schedule is None:
            _step(optimizer, closure)
            return
        groups = [group for group in optimizer.param_groups if group.get("lr")]
        own_rates = [group["lr"] for group in groups]
        scaled = [rate * self.factor(number) for rate in own_rates]
        for group, rate in zip(groups, scaled, strict=True):
            group["lr"] = rate
        try:
            _step(optimizer, closure)
        finally:
            for group, own, used in zip(groups, own_rates, scaled, strict=True):
                if group["lr"] is used:  # Unless the optimizer has set another itself.
                    group["lr"] = own

    def state_dict(self) -> dict[str, Any]:
        names, flat = self._names(), dict[str, Any]()
        for index, one in enumerate(self.holders):
            for weight in (w for group in one.param_groups for w in group["params"]):
                if weight in one.state and (name := names.get(id(weight))):
                    # A weight that several optimizers hold has a state in each.
                    is_first = name not in flat and index < len(self.all)
                    flat[name if is_first else f"{name}@{index}"] = one.state[weight]
        layout = self._layout()
        return {"state": flat, "groups": layout, "initial": self.initial, "outside": self.outside}

    def load_state_dict(self, saved: Mapping[str, Any], scale_rates: bool) -> None:
        """Options that the user has changed since take effect. The rest are as they were saved.

        With `scale_rates`, a changed rate keeps the decay that a scheduler has given the old one.
        """
        counts = [len(groups) for groups in saved["initial"]]
        if counts != [len(groups) for groups in self.initial]:
            raise GlassrunError(
                f"The run began with {sum(counts)} parameter groups, and the optimizer now has "
                f"{len(self.groups())}. Start a new run from this one with warm_start."
            )
        for name in self.outside.keys() & saved["outside"].keys():
            self.outside[name].detach().copy_(saved["outside"][name])
        weights = {**self._named_weights(), **self.outside}
        changes: set[tuple[str, str, str]] = set()
        for index, optimizer in enumerate(self.all):
            sides = saved["initial"][index], self.initial[index], saved["groups"][index]
            groups = _merged_groups(*sides, changes, scale_rates)
            names = [name for group in groups for name in group["params"]]
            if unknown := [name for name in names if name not in weights]:
                raise GlassrunError(
                    f"The optimizer was given weights during training that cannot be found again: "
                    f"{unknown[:5]}. Make them a part of the model from the start, frozen."
                )
            _regroup(optimizer, groups, weights)
            state = (saved["state"].get(f"{n}@{index}", saved["state"].get(n)) for n in names)
            numbered = {position: own for position, own in enumerate(state) if own is not None}
            built = optimizer.param_groups
            optimizer.load_state_dict({**optimizer.state_dict(), "state": numbered})
            for holder in self.holders:  # Loading copies the groups, which wrappers share.
                if holder.param_groups is built:
                    holder.param_groups = optimizer.param_groups
        for index, inner in list(enumerate(self.holders))[len(self.all) :]:
            groups, held = inner.param_groups, self._names()
            names = [held.get(id(w)) for group in groups for w in group["params"]]
            state = (saved["state"].get(f"{name}@{index}") for name in names)
            numbered = {position: own for position, own in enumerate(state) if own is not None}
            inner.load_state_dict({**inner.state_dict(), "state": numbered})
            inner.param_groups = groups  # They may be the wrapper's own.
        for name, old, new in sorted(changes):
            label = "learning rate" if name == "lr" else name
            log.info(f"The optimizer's {label} changes from {old} to {new}.")

    def _names(self) -> dict[int, str]:
        return {id(w): name for name, w in {**self._named_weights(), **self.outside}.items()}

    def _layout(self) -> list[list[Group]]:
        """Each optimizer's groups, with their settings and the names of their weights."""
        names = self._names()
        return [
            [
                _options(group) | {"params": [names.get(id(w), "?") for w in group["params"]]}
                for group in one.param_groups
            ]
            for one in self.all
        ]


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None) -> None:
    optimizer.step(closure) if closure else optimizer.step()


def _merged_groups(
    then: Sequence[Group],
    now: Sequence[Group],
    last: Sequence[Group],
    changes: set[tuple[str, str, str]],
    scale_rates: bool,
) -> list[Group]:
    """The `last` saved groups, with what differs between their first form `then` and `now`."""
    groups = [dict(group) for group in last]
    placed = {name for group in last for name in group["params"]}
    for group, old, new in zip(groups, then, now, strict=False):
        reached = group.get("lr")
        for name in (old.keys() & new.keys()) - {"params"}:
            if old[name] != new[name]:
                group[name] = new[name]
                changes.add(
                    ("lr" if name == "initial_lr" else name, str(old[name]), str(new[name]))
                )
        base = "initial_lr" if "initial_lr" in old and "initial_lr" in new else "lr"
        if scale_rates and reached and old[base]:
            group["lr"] = reached * (new[base] / old[base])
        dropped, before = set(old["params"]) - set(new["params"]), placed.union(old["params"])
        kept = [name for name in group["params"] if name not in dropped]
        group["params"] = kept + [name for name in new["params"] if name not in before]
    return groups


def _regroup(optimizer: Optimizer, groups: list[Group], weights: Mapping[str, Tensor]) -> None:
    built = optimizer.param_groups
    del built[len(groups) :]
    for index, saved in enumerate(groups):
        group = saved | {"params": [weights[name] for name in saved["params"]]}
        if "param_names" in built[0]:
            group["param_names"] = saved["params"]
        if index == len(built):
            built.append(dict(optimizer.defaults))
        for name, value in group.items():
            present = built[index].get(name)
            # A rate that is a tensor, as compiled optimizers want, stays one.
            built[index][name] = present.new_tensor(value) if isinstance(present, Tensor) else value


def _options(group: Mapping[str, Any]) -> Group:
    """A group's settings. What cannot be saved, the optimizer function supplies again."""
    plain = (bool, int, float, str, tuple, type(None))
    return {
        name: value.item() if isinstance(value, Tensor) else value
        for name, value in group.items()
        if isinstance(value, plain) or (isinstance(value, Tensor) and value.ndim == 0)
    }


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
