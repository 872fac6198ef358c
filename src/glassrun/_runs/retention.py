"""`earlier/`: the few outdated checkpoints that a run holds on to, for replays to start from."""

import bisect
from contextlib import suppress
from pathlib import Path

from glassrun._core.journal import read_journal
from glassrun._core.spikes import LEVEL_STEPS, find_spikes
from glassrun._runs.checkpoints import STATE, Checkpoints, move
from glassrun._runs.own_files import checkpoint_files
from glassrun._util.files import DamagedFileError, link_or_copy, read_json
from glassrun._util.folders import staging_of

EARLIER = "earlier"
_MOST_BESIDES_SPIKES = 6


class Earlier(Checkpoints):
    def __init__(self, run_dir: Path, gigabytes: float = 0) -> None:
        super().__init__(run_dir / EARLIER)
        self.most_bytes = gigabytes * 1e9

    def adopt(self, checkpoint: Path) -> None:
        """Take over a checkpoint that is about to be pruned, if it could be kept."""
        if _size(checkpoint) <= self.most_bytes and _is_all_here(checkpoint):
            move(checkpoint, self.folder / checkpoint.name)

    def thin(
        self, others: list[int], wanted: set[int] | None = None, most: int = _MOST_BESIDES_SPIKES
    ) -> None:
        """Keep within the cap, with gaps that widen with age. `others` are the run's own steps.

        The `wanted` ones go last, and do not count toward the `most`.
        """
        sizes = {step: _size(self.path(step)) for step in self.steps()}
        if len(sizes) <= most and sum(sizes.values()) <= self.most_bytes:
            return
        wanted = wanted or {0} | self._before_spikes(sorted({*sizes, *others}))
        while sizes:
            spare = sizes.keys() - wanted
            if len(spare) <= most and sum(sizes.values()) <= self.most_bytes:
                return
            step = _least_missed(sorted(spare or sizes), sorted({*sizes, *others}))
            self.remove([self.path(step)])
            del sizes[step]

    def forget_from(self, step: int) -> None:
        """A trainer is about to take these steps again."""
        self.remove(self.path(later) for later in self.steps() if later >= step)
        self.clear_after(step)

    def share_with(self, checkpoint: Path) -> None:
        """Take a checkpoint of another run. Its files never change, so links to them will do."""
        (staging := staging_of(self.folder / checkpoint.name)).mkdir(parents=True)
        for file in checkpoint_files(checkpoint):
            link_or_copy(str(file), str(staging / file.name))
        staging.rename(self.folder / checkpoint.name)

    def _before_spikes(self, steps: list[int]) -> set[int]:
        """Far enough before each for `explain`, which starts from the calm steps."""
        spikes = find_spikes(read_journal(self.folder.parent))
        places = (bisect.bisect_left(steps, spike.step - LEVEL_STEPS) for spike in spikes)
        return {steps[place - 1] for place in places if place}


def _least_missed(candidates: list[int], steps: list[int]) -> int:
    """The one that leaves the smallest gap for its age."""

    def gap(step: int) -> float:
        place = bisect.bisect_left(steps, step)
        before, after = steps[max(0, place - 1)], steps[min(len(steps) - 1, place + 1)]
        return (after - before) / (steps[-1] - step + 1) if step else float("inf")

    return min(candidates, key=gap)


def _is_all_here(checkpoint: Path) -> bool:
    """The copy of one in a bucket may lack files that were never fetched."""
    with suppress(OSError, DamagedFileError, KeyError):
        return all(
            (checkpoint / name).exists() for name in read_json(checkpoint / STATE)["checksums"]
        )
    return False


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in checkpoint_files(folder))
