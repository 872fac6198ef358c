"""A run directory, opened to use what was trained."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

import glassrun
from glassrun._datasets.info import DATA_FORMAT, MANIFEST, DataInfo, Dataset, info_from_json
from glassrun._runs.checkpoints import AVERAGE, MODEL, STATE, verified_state
from glassrun._runs.directory import Monitor, RunDirectory
from glassrun._runs.weights import list_misfits, load_fitting, load_weights, read_weights
from glassrun._torch.devices import CPU
from glassrun._torch.seeding import globals_preserved, seed_globals
from glassrun._util import names
from glassrun._util.errors import GlassrunError, log, warn
from glassrun._util.files import StrPath, check_format, read_json
from glassrun._util.order import derive_seed
from glassrun.records import Records

Which = int | StrPath | None
ModelSource = nn.Module | Callable[[], nn.Module]


class Run:
    """A trained run, wherever its directory now is.

        model = Run("runs/points").load(net)

    A `step` is a number, "latest" (the default), "best", or the name or path of a checkpoint
    folder, such as `glassrun average` writes.
    """

    def __init__(self, run_dir: StrPath) -> None:
        self._directory = RunDirectory(run_dir)
        self.path = self._directory.path
        self.config = self._directory.read_config()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def steps(self) -> list[int]:
        """The steps of the retained checkpoints, in order."""
        return self._directory.checkpoints.steps()

    def checkpoint(self, step: Which = None) -> Path:
        """The folder of a checkpoint."""
        checkpoints = self._directory.checkpoints
        found: int | None = None
        if step in (None, "latest"):
            found = checkpoints.newest_sound(only=(MODEL, AVERAGE))
        elif step == "best":
            settings = self.config["trainer"]
            found = self._directory.best_step(Monitor.parse(settings["monitor"], settings["hooks"]))
        elif str(step).isdigit():
            found = int(str(step)) if int(str(step)) in self.steps else None
        else:
            for folder in (checkpoints.folder / str(step), Path(str(step))):
                if (folder / STATE).is_file():
                    return folder
        if found is None:
            if step == "best" and self.steps:
                raise GlassrunError(f"{self.path} has no best checkpoint: none has been evaluated.")
            named = sorted(
                path.parent.name for path in checkpoints.folder.glob(f"[A-Za-z]*/{STATE}")
            )
            raise GlassrunError(
                f"{self.path} has no checkpoint {step or 'yet'}."
                + f" It has the steps {self.steps}." * bool(self.steps)
                + f" Its averages are {named}." * bool(named)
            )
        return checkpoints.path(found)

    def load(
        self, model: ModelSource | None = None, *, step: Which = None, averaged: bool = True
    ) -> nn.Module:
        """The model with a checkpoint's weights, in evaluation mode.

        A run with `ema` gives its averaged weights, unless `averaged` is false.
        """
        folder = self.checkpoint(step)
        state = verified_state(folder, only=(MODEL, AVERAGE))
        failed_next = any((self.path / "nonfinite").glob(f"{state['step'] + 1:08}*"))
        if failed_next and state["step"] >= max(self.steps, default=0):
            warn(f"Training stopped after step {state['step']}, because the next was not finite.")
        with globals_preserved():
            source = self.recipe().build if model is None else model
            module = build_model(source, self.config["trainer"]["seed"])
        load_weights(module, folder / MODEL, state["left_out"])
        if averaged and AVERAGE in state["checksums"]:
            load_fitting(module, read_weights(folder / AVERAGE, module))
        return module.eval()

    @functools.cached_property
    def data(self) -> DataInfo:
        """The run's own copy of what datagen knew about its data."""
        self._need_recipe()
        path = self._directory.assets / MANIFEST
        stored = read_json(path)
        check_format(path, stored.get("format"), DATA_FORMAT)
        return info_from_json(stored, self._directory.assets)

    def recipe(self) -> "glassrun.Recipe":
        """The registered model, with the hparams that it was trained with."""
        self._need_recipe()
        recipe: type[glassrun.Recipe] = names.find("model", self.config["model"])
        return recipe._stored(self.config["hparams"], self.data)

    def records(self, split: str = "eval", data_dir: StrPath | None = None) -> Records:
        """A split of the run's data, or of other data that has the same features and assets."""
        self._need_recipe()
        dataset = Dataset(data_dir or self._data_dir(), self.config["problem"])
        if dataset.info.schema_fingerprint != self.data.schema_fingerprint:
            raise GlassrunError(
                f"The data in {dataset.folder} has other features, classes or another vocabulary "
                f"than the run in {self.path} was trained with. Give its own data with --data-dir."
            )
        if data_dir is None and dataset.info.fingerprint != self.data.fingerprint:
            warn(
                f"The data in {dataset.folder} has been remade since the run trained on it. If it "
                f"was split anew, {split!r} may now hold examples that were trained on."
            )
        return dataset.records(split)

    def _data_dir(self) -> Path:
        """The run may have moved together with its data, or alone."""
        near = Path(self.path.resolve(), self.config["data_dir_from_run"]).resolve()
        far = Path(self.config["data_dir"])
        with suppress(GlassrunError):
            same = Dataset(near, self.config["problem"]).info.fingerprint == self.data.fingerprint
            if same or not far.exists():
                return near
        return far

    def _need_recipe(self) -> None:
        if "model" not in self.config:
            raise GlassrunError(
                f"{self.path} was trained from Python, and only a registered model can be rebuilt "
                "from its directory. In Python, pass the model: Run(run_dir).load(model)."
            )


def data_places(data_dir: Path, run_dir: Path) -> dict[str, str]:
    """Where a run's data is: by its full path, and by the way to it from the run."""
    data_dir, run_dir = data_dir.resolve(), run_dir.resolve()
    way = os.path.relpath(data_dir, run_dir) if data_dir.drive == run_dir.drive else data_dir
    return {"data_dir": str(data_dir), "data_dir_from_run": Path(way).as_posix()}


def build_model(model: ModelSource, seed: int) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    seed_globals(derive_seed("model", seed), CPU)
    built: Any = model() if callable(model) else model
    if not isinstance(built, nn.Module):
        raise GlassrunError(
            "The model must be an nn.Module, or a function that returns one. "
            f"Found {type(built).__name__}."
        )
    return built


def warm_start(model: nn.Module, source: StrPath) -> None:
    """Take the weights that fit from a run, or from one checkpoint's folder."""
    folder = Path(source) if (Path(source) / STATE).is_file() else Run(source).checkpoint()
    verified_state(folder, only=(MODEL,))
    weights = read_weights(folder / MODEL, model)
    unfit = load_fitting(model, weights)
    taken = len(weights.keys() - unfit.keys())
    if not taken:
        raise GlassrunError(f"No weight in {folder} fits the model:\n{list_misfits(unfit)}")
    log.info(f"Warm start: took {taken} weights from {folder}.")
    if unfit:
        warn(f"These weights did not fit, and start afresh or are unused:\n{list_misfits(unfit)}")
