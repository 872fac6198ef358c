"""The frozen weights that checkpoints leave out, because they can be had again."""

from pathlib import Path
from typing import Any

from torch import nn

from glassrun._runs.building import Rebuildable, frozen_weights
from glassrun._runs.weights import describe_sources, digest_of
from glassrun._torch.digests import signatures
from glassrun._torch.distributed.processes import Processes


class LeftOut:
    def __init__(self, model: nn.Module, rebuildable: Rebuildable) -> None:
        self.model, self._sources = model, rebuildable.sources
        weights = {k: w for k, w in frozen_weights(model).items() if k in rebuildable.names}
        self._digests = {name: digest_of(weight) for name, weight in weights.items()}
        self._signatures = dict(zip(weights, signatures(list(weights.values())), strict=True))

    def names(self) -> list[str]:
        return sorted(self._digests)

    def describe(self, processes: Processes, run_dir: Path) -> dict[str, Any]:
        """For `state.json`. A weight that is thawed or written to is saved from then on."""
        frozen = frozen_weights(self.model) if self._digests else {}
        names = [name for name in self._digests if name in frozen]
        now = zip(names, signatures([frozen[name] for name in names]), strict=True)
        same = {name for name, signature in now if signature == self._signatures[name]}
        everywhere = set.intersection(*processes.gather(same))
        self._digests = {name: one for name, one in self._digests.items() if name in everywhere}
        return {
            "left_out": self.names(),
            "left_out_digests": self._digests,
            "left_out_from": describe_sources(self._sources if self._digests else [], run_dir),
        }
