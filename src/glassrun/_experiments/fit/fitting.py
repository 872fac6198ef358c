"""`fit`: datagen, a choice of model, and training, all in one run directory."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat

from glassrun._data.datagen import make_data
from glassrun._data.info import Dataset
from glassrun._experiments.assembly import RecipeTrainer, trainer_by_name
from glassrun._experiments.fit import plans, warm
from glassrun._experiments.fit.all_rows import train_on_all_rows
from glassrun._experiments.fit.folds import Choice, cross_validate, suits_folds
from glassrun._experiments.fit.own_data import delete_former_data, replacing_data
from glassrun._experiments.fit.scores import summary
from glassrun._experiments.fit.source import (
    A_FRAME,
    SOURCES,
    as_file,
    check_same_request,
    content_digest,
    problem_of,
)
from glassrun._experiments.fit.thresholds import Goal
from glassrun._runs.run import Run
from glassrun._runs.store import Store
from glassrun._torch.devices import pick_device
from glassrun._torch.distributed.processes import current_processes, join_processes
from glassrun._training.settings import Resume
from glassrun._util import names
from glassrun._util.errors import GlassrunError, log, option
from glassrun._util.files import StrPath, url_in
from glassrun._util.settings import checked, construct, parse_overrides
from glassrun.records._files import is_url

_FEWEST_MISTAKES = 10
_SIDE_FROM_SCRATCH = 64


def fit(
    source: Any,
    *,
    run_dir: StrPath,
    label: str | Sequence[str] | None = None,
    pretrained: StrPath | None = None,
    seconds: float | None = None,
    threshold: str | float | None = None,
    warm_start: Run | StrPath | None = None,
    hparams: Mapping[str, Any] | str = "",
    device: str | torch.device | None = None,
    resume: Resume = "auto",
    recompute: bool | None = None,
    **options: Any,
) -> Run:
    """Choose a model for a table, chats, a folder of images, arrays or records, and train it.

        run = fit("customers.csv", label="churned", run_dir="runs/churn")
        run = fit("pairs.csv", prompt="article", answer="summary", run_dir="runs/summaries")

    `source` is a path or a pandas DataFrame. `label` is the column to predict, or a list of them.
    `pretrained` is a model on the Hugging Face hub, a folder, or "none" to train from scratch.
    `seconds` is roughly the most time to take, and `hparams` overrides the chosen settings.
    `threshold` is a probability, "f1", "recall=0.8" or "precision=0.9". `warm_start` is an earlier
    run to go on from. `recompute` saves memory, as the `Trainer`'s does. Other keywords go to the
    problem that reads the source, such as `ignore="id"`.

    Calling it again resumes, and `resume="restart"` deletes the run and starts afresh.
    """
    request = Request(
        run_dir=run_dir,
        label=label,
        pretrained=pretrained,
        seconds=seconds,
        threshold=threshold,
        warm_start=warm_start,
        hparams=hparams,
        device=device,
        resume=resume,
        recompute=recompute,
    )
    log.info(request.carry_out(source, options))
    return Run(run_dir)


@dataclasses.dataclass(kw_only=True)
class Request:
    """The arguments of `fit`, but for those of the source's problem."""

    run_dir: StrPath
    label: str | Sequence[str] | None
    pretrained: StrPath | None
    seconds: float | None
    threshold: str | float | None
    warm_start: Run | StrPath | None
    hparams: Mapping[str, Any] | str
    device: str | torch.device | None
    resume: str
    recompute: bool | None

    def __post_init__(self) -> None:
        self._started, self._store = time.monotonic(), Store(self.run_dir)
        self.seconds = checked("argument", "seconds", self.seconds, PositiveFloat | None)
        self.resume = checked("argument", "resume", self.resume, Resume)
        hparams = self.hparams
        self._overrides = parse_overrides(hparams) if isinstance(hparams, str) else dict(hparams)
        self._goal = None if self.threshold is None else Goal.parse(self.threshold)
        self._choice: Choice | None = None

    def carry_out(self, source: Any, options: Mapping[str, Any]) -> str:
        """Returns the summary, which of several processes only the first has."""
        given = {**options, "source": source}
        if self.label is not None:
            labels = self.label if isinstance(self.label, list | tuple) else [self.label]
            given["label"] = ",".join(map(str, labels))
        with tempfile.TemporaryDirectory() as scratch:
            files = {
                name: as_file(given[name], Path(scratch, f"{name}.parquet"))
                for name in SOURCES
                if given.get(name) is not None or name == "source"
            }
            asked = self._as_stored(given, files)
            if (
                self._store.exists()
                and self.resume != "restart"
                and self._store.checkpoints.steps()
            ):
                trainer = self._go_on(asked, [*files.values()])
            else:
                trainer = self._begin(asked, given | files)
        processes = current_processes()
        train_on_all_rows(trainer, processes)
        said = processes.on_first(
            lambda: summary(Run(self.run_dir), trainer, self._choice, self._goal)
        )
        return "" if processes.rank else said

    def _as_stored(self, given: Mapping[str, Any], files: Mapping[str, StrPath]) -> dict[str, Any]:
        source = str(files["source"])
        asked = {"pretrained": self.pretrained, **given}
        asked["source"] = source if is_url(source) else str(Path(source).resolve())
        asked |= {name: A_FRAME for name, file in files.items() if file is not given[name]}
        if self.warm_start is not None:
            old = self.warm_start
            place = old._store.location if isinstance(old, Run) else old
            asked["warm_start"] = url_in(place) or str(Path(place).resolve())
        stored: dict[str, Any] = json.loads(json.dumps(asked, default=str))
        return stored

    def _go_on(self, asked: Mapping[str, Any], sources: list[StrPath]) -> RecipeTrainer:
        check_same_request(run := Run(self.run_dir), asked, sources)
        if self._goal:
            self._goal.classes_in(run.data)
        limits: dict[str, Any] = {k: getattr(self, k) for k in ("device", "resume", "recompute")}
        if self.seconds != run.config["fit"]["seconds"]:  # Or it has what was left of them.
            limits["seconds"] = self.seconds
        return _train(trainer_by_name(self.run_dir, hparams=self._overrides, **limits))

    def _begin(self, asked: Mapping[str, Any], options: dict[str, Any]) -> RecipeTrainer:
        store, pretrained = self._store, self.pretrained and str(self.pretrained)
        digest = content_digest(filter(None, map(options.get, SOURCES)), store.path)
        old = warm.earlier_run(asked["warm_start"], store) if "warm_start" in asked else None
        if old:
            options = warm.options_of(old) | options
            pretrained = pretrained or warm.pretrained_of(old)
        from_scratch = pretrained is not None and str(pretrained).lower() == "none"
        if (name := problem_of(options["source"], options)) == "chats" and pretrained is not None:
            if from_scratch:
                raise GlassrunError(
                    "Chats need a pretrained model. To learn pairs from scratch, train the model "
                    "transformer on the problem translate."
                )
            options["pretrained"] = pretrained
        with replacing_data(store, name):
            dataset = _make_data(name, store, options, from_scratch, old)
            if self._goal:
                self._goal.classes_in(dataset.info)
            wishes = plans.Wishes(
                pretrained=None if pretrained is None or from_scratch else str(pretrained),
                from_scratch=from_scratch,
                seconds=self.seconds,
                device=pick_device(self.device),
                hparams=warm.hparams_of(old) | self._overrides if old else self._overrides,
            )
            plan = plans.choose(dataset, wishes)
            if old:
                warm.start_from(old, plan)
            by_folds = not old and self._cross_validate(plan, dataset, wishes.device)
            log.info(plan.reason)
            kept = {
                "asked": asked,
                "seconds": self.seconds,
                "tuning": self._overrides.get("tuning"),
            }
            left = self._seconds_left()
            trainer = trainer_by_name(
                self.run_dir,
                kept | {"digest": digest, "folds": by_folds},
                problem=name,
                model=plan.model,
                hparams=plan.hparams,
                data_dir=store.own_data,
                device=self.device,
                resume=self.resume,
                recompute=self.recompute,
                seconds=left and float(f"{max(left - plan.setup, left / 4):.4g}"),
                **plan.options,
            )
            return _train(trainer)

    def _seconds_left(self) -> float | None:
        spent = time.monotonic() - self._started
        return self.seconds and max(self.seconds - spent, self.seconds / 2)

    def _cross_validate(self, plan: plans.Plan, dataset: Dataset, device: torch.device) -> bool:
        """For few examples, this takes the place of stopping on the split `eval`."""
        recipe = names.find("model", plan.model).recipe(plan.hparams, dataset.info)
        recipe.device = device
        if not suits_folds(recipe, dataset):
            return False
        self._recipe = recipe  # While it lives, no other has to read the examples again.

        def choose() -> dict[str, Any] | None:
            log.info("There are few examples, so the model is chosen by cross-validation.")
            seconds = self.seconds and self.seconds / 2
            self._choice = cross_validate(recipe, dataset, {*self._overrides}, seconds)
            if self._choice is None:
                log.info("The time does not allow that, so the split `eval` decides.")
            return self._choice.hparams if self._choice else None

        if chosen := join_processes(device).on_first(choose):
            plan.settle(chosen)
        return chosen is not None


def _make_data(
    name: str, store: Store, options: Mapping[str, Any], from_scratch: bool, old: Run | None
) -> Dataset:
    source = options["source"]
    if name == "image_folder" and store.path.resolve().is_relative_to(Path(source).resolve()):
        raise GlassrunError(f"{store.path} would be a class of {source}. Put the run elsewhere.")
    if name == "image_folder" and "label" in options:
        raise GlassrunError(f"A picture's class is its folder's name. Leave out {option('label')}.")
    if name == "tfrecords":  # The run holds its own data.
        options = {"copy_records": True, **options}
    if from_scratch and name in ("image_folder", "tfrecords"):
        options = {"max_image_size": _SIDE_FROM_SCRATCH, **options}
    if old and name == "table":
        options = {**options, "vocabulary": str(old.path)}
    problem = construct("option", names.find("problem", name), {**options, "source": str(source)})
    if old and name == "table":
        problem._trained_on = warm.keys_trained_on(old)
    splits = make_data([problem], store.own_data, keep_former=True)
    log.info(", ".join(f"{split}: {len(one):,} examples" for split, one in splits.items()) + ".")
    return Dataset(store.own_data, name)


def _train(trainer: RecipeTrainer) -> RecipeTrainer:
    """Tuning that fit chose goes on only if the frozen encoder leaves it mistakes to mend."""
    asked, store = trainer.names["fit"], Store(trainer.run_dir)
    tunes_encoder = trainer.names["model"] == "pretrained" and trainer.hparams["tuning"] != "frozen"
    chose_tuning = tunes_encoder and not asked["tuning"]
    for step in trainer.iterate():
        if step.number == 1:
            delete_former_data(store, trainer.names["problem"])
        if step.number == 1 and chose_tuning:
            results = store.read_results("eval", 1)
            mistakes = round((1 - results.get("accuracy", 0)) * results.get("examples", 0))
            if "f1_micro" not in results and results and mistakes < _FEWEST_MISTAKES:
                log.info(
                    f"The frozen encoder makes {mistakes} mistakes, too few to judge tuning by."
                )
                step.stop()
    return trainer
