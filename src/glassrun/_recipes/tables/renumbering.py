"""For a warm start: a `TableNet`'s weights, with categories and classes matched by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from glassrun._recipes.tables.network import TableNet


def renumbered(
    weights: Mapping[str, Tensor], old: Any, new: Any, net: TableNet
) -> dict[str, Tensor]:
    """`old` and `new` are kinds with the same inputs. `net` has been fitted to the new data."""
    found = dict(weights)
    if "linear.share" in found:  # The network goes on from what the linear part leaves to it.
        for name in ("heads", "bias"):
            found[name] = found[name] * (1 - found["linear.share"])
        found["linear.share"] = torch.zeros(())
    if net.categories is not None:
        old_rows, rows = found["categories.rows"], net.categories.rows.cpu()
        places, is_known = _places(old, new)
        taken, own = old_rows[places], torch.arange(len(rows))
        found["categories.rows"] = torch.where(is_known & (taken == places), own, rows)
        found["categories.embedding.weight"] = found["categories.embedding.weight"][taken]
        if (table := found.get("linear.looked_up")) is not None:
            found["linear.looked_up"] = torch.cat([table[taken], table[len(old_rows) :]])
    if hasattr(new, "class_names"):
        known = {name: at for at, name in enumerate(old.class_names)}
        places = torch.tensor([known.get(name, -1) for name in new.class_names])
        for name in found.keys() & {
            "heads",
            "bias",
            "linear.dense",
            "linear.looked_up",
            "linear.bias",
        }:
            found[name] = found[name][..., places] * (places >= 0)
    return found


def _places(old: Any, new: Any) -> tuple[Tensor, Tensor]:
    """For each new embedding, the old one of its name, or else the one for what was never seen."""
    places, first = [], 0
    for name in (name for name in new.input_names if name in new.categories):
        known = {value: first + at for at, value in enumerate(old.categories[name], 1)}
        places += [
            (first, True),
            *((known.get(v, first), v in known) for v in new.categories[name]),
        ]
        first += 1 + len(known)
    at, is_known = zip(*places, strict=True)
    return torch.tensor(at), torch.tensor(is_known)
