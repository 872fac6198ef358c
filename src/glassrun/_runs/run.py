"""A run directory, opened to use what was trained."""

import dataclasses
import functools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from torch import nn

import glassrun
from glassrun._data.info import MANIFEST, DataInfo, Dataset, read_info
from glassrun._data.several import Datasets
from glassrun._data.text.starts import tell_problem
from glassrun._runs.building import ModelSource, Origin, construct, fill
from glassrun._runs.checkpoints import AVERAGE, CONFIG, MODEL, STATE, Checkpoint, verified
from glassrun._runs.mirror import OWN_DATA, location_of, mirror_of
from glassrun._runs.monitor import Monitor
from glassrun._runs.recorded import is_recording
from glassrun._runs.store import Store, checkpoint_folder
from glassrun._runs.weights import load_fitting, read_weights
from glassrun._torch.clock import stamp
from glassrun._torch.modules import named_modules
from glassrun._torch.seeding import globals_preserved
from glassrun._util import names
from glassrun._util.errors import GlassrunError, log, option, unknown_name, warn
from glassrun._util.files import StrPath, read_json, url_in, way_to
from glassrun._util.redaction import redacted
from glassrun.records import Records

Which = int | StrPath | None
ALL_ROWS = "all-rows"


class RegisteredModel(Protocol):
    """What the table of names holds for a model, and all that a run asks of the layers above."""

    def recipe(self, hparams: Mapping[str, Any], data: DataInfo) -> "glassrun.Recipe": ...

    def trainer(self, run_dir: str, options: Mapping[str, Any]) -> "glassrun.Trainer": ...


class Run:
    """A run directory, opened to load its model or read its data. It may have been moved.

        model = Run("runs/points").load(net)

    Where a method takes a `step`, give a step's number, "latest", "best", or the name or path of
    a checkpoint folder, such as `glassrun average` writes. The default is "latest", except in a
    run that `fit` made. There it is "all-rows", the model that has learnt the held-out examples
    too, or else "best".

    If the run trained on several problems, `problem` chooses the one that the loaded model is to
    solve, and whose examples `records` returns.
    """

    def __init__(self, run_dir: StrPath, *, problem: str | None = None) -> None:
        self._store = Store(run_dir)
        self.path = self._store.path
        self.config = self._store.read_config()
        self._uses: set[str] = set()
        self._problem = None if problem is None else self._own_problem(problem)

    def _own_problem(self, name: str) -> str:
        need_recipe(self)
        problems = self.config["problems"]
        if name not in problems:  # It may be another of that problem's names.
            name = getattr(names.entries("problem").get(name), "name", name)
        if name not in problems:
            raise unknown_name("problem of this run:", name, problems)
        return name

    def __repr__(self) -> str:
        return f"Run({redacted(self._store.location)!r})"

    @property
    def steps(self) -> list[int]:
        """The steps of the retained checkpoints, in order."""
        self._store.refresh()
        return self._store.checkpoints.steps()

    def checkpoint(self, step: Which = None) -> Path:
        """The folder of a checkpoint. One in a bucket is fetched to the local cache."""
        folder = find_checkpoint(self, step)
        return verified(folder).folder if mirror_of(folder) else folder

    def load(
        self, model: ModelSource | None = None, *, step: Which = None, averaged: bool = True
    ) -> nn.Module:
        """The model with a checkpoint's weights, in evaluation mode.

        `model` is the module that was trained, or a function that builds it. A run of a registered
        model needs neither. If the run has `ema`, the moving average of the weights is loaded,
        unless `averaged` is false.
        """
        folder, state = saved = verified(find_checkpoint(self, step), only=(MODEL, AVERAGE))
        self._warn_of_doubts(state)
        self._note_use(folder.name)
        seed = self.config["trainer"]["seed"]
        with globals_preserved():
            module = construct(self.recipe().build if model is None else model, seed)
        fill(module, Origin(seed=seed, checkpoint=saved))
        if averaged and saved.holds(AVERAGE):
            load_fitting(module, read_weights(folder / AVERAGE, module))
        parts = named_modules(module)
        for path in parts.keys() & state.get("attributes", {}):
            vars(parts[path]).update(state["attributes"][path])
        stamp(module, state["step"], reads_it=state.get("reads_step", False))
        if "model" in self.config:
            tell_problem(module, self.data)
        return module.eval()

    def trainer(self, **options: Any) -> "glassrun.Trainer":
        """The trainer of a registered model, as `glassrun.train` would make it to resume.

        `options` are those of `glassrun.train`, such as `hparams={"train_steps": 5000}`.
        """
        return self._registered().trainer(self._store.location, options)

    @functools.cached_property
    def data(self) -> DataInfo:
        """The description of the data that the run trained on, from the run's own copy."""
        need_recipe(self)
        remedy = f"Copy {Path(self.config['data_dir'], self.config['problem'], MANIFEST)} over it."
        info, _ = read_info(self._store.assets / MANIFEST, self._store.assets, remedy)
        problems = tuple(self.config["problems"])
        return dataclasses.replace(info, problems=problems, chosen_problem=self._problem)

    def recipe(self) -> "glassrun.Recipe":
        """The registered model, with the hparams that it was trained with."""
        return self._registered().recipe(self.config["hparams"], self.data)

    def _registered(self) -> RegisteredModel:
        need_recipe(self)
        registered: RegisteredModel = names.find("model", self.config["model"])
        return registered

    def records(self, split: str = "eval", data_dir: StrPath | None = None) -> Records:
        """A split of the run's data, or of other data that has the same features and assets."""
        need_recipe(self)
        datasets = Datasets(data_dir or data_dir_of(self), self.data.problems)
        if datasets.info.schema_fingerprint != self.data.schema_fingerprint:
            raise GlassrunError(
                f"The data in {datasets.info.assets.parent} has other features, classes or another "
                f"vocabulary than the run in {self.path} was trained with. Give its own data "
                f"with {option('data_dir')}."
            )
        for dataset in () if data_dir else datasets.remade_since(self.config["data"]):
            remade = f"The data in {dataset.folder} has been remade since the run trained on it"
            hold_out, before = dataset.info.hold_out, self.data.hold_out
            if hold_out is None or split != "eval":
                warn(
                    f"{remade}. If it was split anew, {split!r} may now hold examples that "
                    "were trained on."
                )
            elif before and hold_out.rule and hold_out.rule == before.rule:
                log.info(f"{remade}. Each example has kept its side of the split.")
            else:
                raise GlassrunError(
                    f"{remade}, and split anew, so 'eval' may hold examples that were trained on. "
                    "Score new examples with `glassrun eval --input`, or train again."
                )
        if not data_dir:
            self._note_use(split)
        return datasets.records(split, self._problem)

    def _note_use(self, name: str) -> None:
        if name not in self._uses and {name, *self._uses} >= {"eval", ALL_ROWS} >= {name}:
            warn(
                "This model has learnt the split 'eval' too. To score that split, load the one "
                'that has not: run.load(step="best").'
            )
        self._uses.add(name)

    def _warn_of_doubts(self, state: dict[str, Any]) -> None:
        failed_next = any((self.path / "nonfinite").glob(f"{state['step'] + 1:08}*"))
        if failed_next and state["step"] >= max(self.steps, default=0):
            warn(f"Training stopped after step {state['step']}, because the next was not finite.")
        if state.get("not_finite"):
            warn(f"At step {state['step']} these weights are not finite: {state['not_finite']}.")
        from_elsewhere = self.config.get("options", {}).get("warm_start")
        if from_elsewhere and state["left_out"] and "left_out_digests" not in state:
            warn(
                f"This checkpoint leaves out frozen weights that came from {from_elsewhere}, and "
                "they are not loaded. Train it one step further, which records where they are."
            )


def run_store(run: Run) -> Store:
    return run._store


def all_rows_of(run: Run) -> Path | None:
    """The model that `fit` trained on every example, unless the run has been trained on since."""
    checkpoints = run_store(run).checkpoints
    folder = checkpoints.folder / ALL_ROWS
    is_current = (folder / STATE).is_file() and [
        read_json(folder / STATE).get("follows")
    ] == checkpoints.steps()[-1:]
    return folder if is_current else None


def find_checkpoint(run: Run, step: Which) -> Path:
    run_store(run).refresh()
    return (step is None and all_rows_of(run)) or _find(run, step)


def validated_checkpoint(run: Run) -> Path:
    """The default among those that never trained on the split `eval`."""
    run_store(run).refresh()
    return _find(run, None)


def best_step_of(store: Store, config: Mapping[str, Any], is_asked_for: bool = False) -> int | None:
    """None unless it `is_asked_for`, or is the run's default."""
    if not (is_asked_for or config.get("default_checkpoint") == "best"):
        return None
    return store.best_step(Monitor.parse(config["trainer"]["monitor"], config["trainer"]["hooks"]))


def _find(run: Run, step: Which) -> Path:
    store = run_store(run)
    checkpoints = store.checkpoints
    if step in ("best", None) and (best := best_step_of(store, run.config, bool(step))) is not None:
        return checkpoints.path(best)
    if step in (None, "latest"):
        if newest := checkpoints.newest_sound(only=(MODEL, AVERAGE)):
            return newest.folder
    elif str(step).isdigit():
        if (folder := checkpoints.path(int(str(step)))).is_dir():
            return folder
    elif step != "best":
        for folder in (checkpoints.folder / str(step), checkpoint_folder(str(step))):
            if (folder / STATE).is_file():
                _check_meaning(run, folder)
                return folder
    location, steps = store.location, checkpoints.steps()
    if step == "best" and steps:
        raise GlassrunError(f"{location} has no best checkpoint: none has been evaluated.")
    named = sorted(path.parent.name for path in checkpoints.folder.glob(f"[A-Za-z]*/{STATE}"))
    raise GlassrunError(
        f"{location} has no checkpoint {'yet' if step is None else step}."
        + f" It has the steps {steps}." * bool(steps)
        + f" Its averages are {named}." * bool(named)
    )


def _check_meaning(run: Run, folder: Path) -> None:
    """Another run's weights may have the right shapes, and mean other tokens or classes."""
    if "model" not in run.config:
        return
    theirs = Store(folder.resolve().parent.parent).assets
    if (theirs / MANIFEST).is_file():
        if read_json(theirs / MANIFEST)["schema_fingerprint"] != run.data.schema_fingerprint:
            raise GlassrunError(
                f"{folder} was trained with another vocabulary, or other classes or features, "
                f"than the run in {run.path}. Give its own run as {option('run_dir')}."
            )
    elif (folder / CONFIG).is_file():
        trained_on = read_json(folder / CONFIG)["data"].get("fingerprint")
        if trained_on != run.config["data"].get("fingerprint"):
            warn(f"{folder} was trained on other data. Its vocabulary or classes may differ.")


def data_dir_of(run: Run) -> StrPath:
    """The run may have moved together with its data, or alone."""
    way = run.config["data_dir_from_run"]
    if url := url_in(run_store(run).own_data if way == OWN_DATA else way):
        return url
    near = Path(run.path.resolve(), way).resolve()
    far = Path(run.config["data_dir"])
    with suppress(GlassrunError):
        same = Dataset(near, run.config["problem"]).info.fingerprint == run.data.fingerprint
        if same or not far.exists():
            return near
    return far


def need_recipe(run: Run) -> None:
    if is_recording(run.config):
        raise GlassrunError(
            f"{run.path} is the recording of a script, which alone knows its model and its data. "
            "Give eval, rewind, explain, suspects, why, probe, diff or report the script too. "
            "In Python, Run(run_dir).load(model) gives a model its last weights."
        )
    if "model" not in run.config:
        raise GlassrunError(
            f"{run.path} was trained from Python, and only a registered model can be rebuilt "
            "from its directory. In Python, pass the model: Run(run_dir).load(model)."
        )


def data_places(data_dir: StrPath, run_dir: Path) -> dict[str, str]:
    """Where a run's data is: by its full path, and by the way to it from the run."""
    if url := url_in(data_dir):
        is_inside = url == location_of(run_dir / OWN_DATA)
        return {"data_dir": url, "data_dir_from_run": OWN_DATA if is_inside else url}
    data_dir = Path(data_dir)
    return {"data_dir": str(data_dir.resolve()), "data_dir_from_run": way_to(data_dir, run_dir)}


def checkpoint_of(source: StrPath) -> Checkpoint:
    """The weights of a run's newest checkpoint, or of one checkpoint's folder."""
    folder = checkpoint_folder(source)
    is_one = (folder / STATE).is_file()
    return verified(folder if is_one else validated_checkpoint(Run(source)), (MODEL,))
