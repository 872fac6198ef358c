"""Once validation has said how long to train, a last model does that on every row."""

import dataclasses
import math
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from glassrun._data.chats.kind import Chats
from glassrun._experiments.assembly import RecipeTrainer
from glassrun._experiments.recipe import training_reader
from glassrun._runs.average import write_average
from glassrun._runs.checkpoints import STATE, Checkpoints
from glassrun._runs.run import ALL_ROWS, Run, all_rows_of, find_checkpoint, run_store
from glassrun._torch.distributed.processes import Processes
from glassrun._training.options import Assembly
from glassrun._util.errors import log, option, silenced
from glassrun._util.files import TEMPORARY_SUFFIX, read_json
from glassrun.records import Records

_LEAST_GAIN = 1.05  # in rows
_UNWATCHED = {"hooks": {}, "check": False, "earlier_gb": 0, "resume": "auto"} | dict.fromkeys(
    ["tracker", "seconds", "patience", "tolerance"]
)


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class _OnAllRows(RecipeTrainer):
    records: Records

    def _assembly(self) -> Assembly:
        return Assembly(
            initialize=lambda model: self.recipe.initialize(model, self.records),
            adapt=self._adapted,
        )


def train_on_all_rows(trainer: RecipeTrainer, processes: Processes) -> None:
    """It is stored as a named checkpoint. If it is cut short, the same `fit` starts it again."""
    (dataset,) = trainer.dataset.each.values()
    data, run = dataset.info, Run(trainer.run_dir)
    if not data.hold_out or isinstance(data.kind, Chats):
        return
    paths = [path for split in data.sizes if split != "test" for path in dataset.paths(split)]
    records = Records(paths, data.features)
    growth = len(records) / data.sizes["train"]
    if not (steps := processes.on_first(lambda: _steps(run, growth, trainer.seconds))):
        return
    if processes.rank == 0:
        log.info(f"Training again, on all {len(records):,} examples, for {steps:,} step(s).")
    fields = (one.name for one in dataclasses.fields(trainer) if one.init)
    settings: dict[str, Any] = {name: getattr(trainer, name) for name in fields} | _UNWATCHED
    if trainer.hparams["schedule"] == "constant":
        settings |= {"steps": steps, "epochs": None}
    elif trainer.steps:  # It keeps its shape, and is left at the same point.
        settings["steps"] = max(steps, math.ceil(growth * trainer.steps))
    if trainer.warm_start:
        settings["warm_start"] = Run(trainer.names["fit"]["asked"]["warm_start"]).checkpoint()
    with ExitStack() as cleanup, silenced():
        scratch = processes.on_first(lambda: _scratch(run, cleanup))
        settings |= {"run_dir": scratch, "data": training_reader(trainer.recipe, records)}
        for step in _OnAllRows(**settings, records=records).iterate():
            if step.number >= steps:
                step.stop()
        processes.on_first(lambda: _keep(Checkpoints(scratch / "checkpoints"), run))


def _steps(run: Run, growth: float, seconds: float | None) -> int:
    """For as many epochs as validation chose. 0 is for no training."""
    if growth < _LEAST_GAIN or all_rows_of(run):
        return 0
    chosen = "latest" if run.config["fit"].get("folds") else "best"
    last, best = (read_json(find_checkpoint(run, one) / STATE) for one in ("latest", chosen))
    if seconds and last["seconds"] + growth * best["seconds"] > seconds:
        log.info(
            f"No time is left to learn the held-out rows too. Raise {option('seconds')} for that."
        )
        return 0
    return round(growth * int(best["step"])) if best["step"] > 1 else 1


def _scratch(run: Run, cleanup: ExitStack) -> Path:
    """Inside the run, where every process can reach it, unless the run is in a bucket."""
    if run_store(run).mirror:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    folder = run.path / f".{ALL_ROWS}{TEMPORARY_SUFFIX}"
    shutil.rmtree(folder, ignore_errors=True)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _keep(made: Checkpoints, run: Run) -> None:
    store = run_store(run)
    target = store.checkpoints.folder / ALL_ROWS
    write_average([made.path(made.steps()[-1])], target, follows=run.steps[-1])
    store.publish()
