"""Turns names, as the command line gives them, into a Trainer."""

import dataclasses
import math
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import nn

from glassrun._datasets.info import MANIFEST, DataInfo, Dataset, info_to_json
from glassrun._datasets.kinds import ArrayKind
from glassrun._evaluation.evaluator import Evaluator
from glassrun._experiments import registry
from glassrun._experiments.recipe import Recipe
from glassrun._input.reader import InputReader
from glassrun._runs.checkpoints import STATE
from glassrun._runs.directory import Monitor, RunDirectory
from glassrun._runs.run import Run, build_model, data_places
from glassrun._tasks.hparams import HParams, with_overrides
from glassrun._training.hooks import Hook, Periodic, every
from glassrun._training.probe_summaries import ProbeSummaries
from glassrun._training.schedules import Schedule
from glassrun._training.session import Session
from glassrun._training.trainer import Trainer
from glassrun._training.watchers import Histograms, Profile, SampleImages
from glassrun._util.errors import GlassrunError, unknown_name, warn
from glassrun._util.files import atomic_file, read_json, write_json
from glassrun._util.settings import parse_period

_DEFAULT_STEPS = 1000
# Unlike the rest, these belong to one sitting and are not carried into the next.
_NOT_STORED = ("device", "resume")


@dataclass(eq=False, kw_only=True)
class RecipeTrainer(Trainer):
    """Stores enough in the run for its model to be rebuilt from the directory alone."""

    recipe: Recipe
    dataset: Dataset
    names: Mapping[str, Any]

    def _config(self, session: Session) -> dict[str, Any]:
        data = {"fingerprint": self.dataset.info.fingerprint}
        return {**self.names, **super()._config(session), "data": data}

    def _dashboard_row(self, session: Session) -> Mapping[str, Any]:
        return {"problem": self.names["problem"], "model": self.names["model"], **self.hparams}

    def _initialize(self, model: nn.Module) -> None:
        self.recipe.initialize(model, self.dataset.records("train"))
        if self.warm_start is not None:
            _warn_of_other_numbering(Path(self.warm_start), self.dataset.info)

    def _write_assets(self, folder: Path) -> None:
        def durable_copy(source: str, target: str) -> None:
            with Path(source).open("rb") as original, atomic_file(target) as copy:
                shutil.copyfileobj(original, copy)

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if self.dataset.info.assets.is_dir():  # Git and some archives drop an empty folder.
            assets = self.dataset.info.assets
            shutil.copytree(assets, folder, copy_function=durable_copy, dirs_exist_ok=True)
        write_json(folder / MANIFEST, info_to_json(self.dataset.info))


def recipe_trainer(
    run_dir: Path,
    *,
    problem: str | None = None,
    model: str | None = None,
    hparams_set: str | None = None,
    overrides: Mapping[str, Any] = {},
    data_dir: Path | None = None,
    options: Mapping[str, Any] = {},
) -> RecipeTrainer:
    """What is not given comes from the run, if any. `options` are `train`'s other flags."""
    stored: Mapping[str, Any] = {}
    directory = RunDirectory(run_dir)
    # A full command owes nothing to an attempt that failed before its first checkpoint.
    starts_afresh = problem and (model or hparams_set) and not directory.checkpoints.steps()
    if directory.exists() and not starts_afresh:
        run = Run(run_dir)
        run._need_recipe()
        stored = run.config
        data_dir = data_dir or run._data_dir()
    model, hparams = resolve_hparams(model, hparams_set, overrides, stored)
    problem = _problem_name(problem or stored.get("problem"), data_dir)
    if data_dir is None:
        raise GlassrunError("Missing --data-dir: the folder that datagen wrote.")
    dataset = Dataset(data_dir, problem)
    recipe = registry.model(model)(hparams, dataset.info)
    reader = _training_reader(recipe, dataset)

    options = {**stored.get("options", {}), **options}
    unlimited = hparams.epochs or options.get("seconds")
    steps = hparams.train_steps or (None if unlimited else _DEFAULT_STEPS)
    if "eval_every" not in options:
        options["eval_every"] = _evaluation_period(recipe, reader, steps)
    if options.get("monitor", recipe.monitor) != recipe.monitor and "eval" in dataset.info.sizes:
        _check_monitor(recipe, dataset, options["monitor"])
    names = {
        "problem": problem,
        "model": model,
        **data_places(data_dir, run_dir),
        "options": {name: value for name, value in options.items() if name not in _NOT_STORED},
    }
    own = {field.name for field in dataclasses.fields(Trainer)}
    passed_on: dict[str, Any] = {"monitor": recipe.monitor} | {
        k: v for k, v in options.items() if k in own
    }
    if "save_every" in options:
        passed_on["save_every"] = parse_period("--save-every", options["save_every"])
    if options.get("keep") == 0:
        passed_on["keep"] = None
    shared = ("seed", "epochs", "clip_norm", "ema", "microbatches", "precision", "compile")
    return RecipeTrainer(
        recipe.build,
        recipe.loss,
        reader,
        run_dir=run_dir,
        steps=steps,
        optimizer=recipe.optimizer,
        schedule=Schedule(hparams.schedule, warmup=hparams.warmup_steps, hold=hparams.hold),
        hooks=_hooks(recipe, dataset, options),
        hparams=asdict(hparams),
        recipe=recipe,
        dataset=dataset,
        names=names,
        **{name: getattr(hparams, name) for name in shared},
        **passed_on,
    )


def resolve_hparams(
    model: str | None,
    hparams_set: str | None,
    overrides: Mapping[str, Any],
    stored: Mapping[str, Any] = {},
) -> tuple[str, HParams]:
    """The model's name and hparams: from the set, the model's defaults or the run, overridden."""
    if hparams_set is not None:
        owner, base = registry.hparams_set(hparams_set)
        model = model or owner
        if not isinstance(base, registry.model(model).hparams_class):
            raise GlassrunError(
                f"The hparams set {hparams_set!r} is for the model {owner!r}, not for {model!r}."
            )
    elif model is not None:
        base = registry.model(model).hparams_class()
    elif stored:
        model = str(stored["model"])
        base = with_overrides(registry.model(model).hparams_class(), stored["hparams"])
    else:
        raise GlassrunError("Missing --model. `glassrun list models` shows them.")
    return model, with_overrides(base, overrides)


def _training_reader(recipe: Recipe, dataset: Dataset) -> InputReader:
    reader = recipe.reader(dataset.records("train"), True)
    if type(recipe).transform is Recipe.transform:
        return reader
    own = reader.transform or (lambda batch, context: batch)
    return dataclasses.replace(
        reader, transform=lambda batch, context: recipe.transform(own(batch, context), context)
    )


def _problem_name(problem: str | None, data_dir: Path | None) -> str:
    if problem is None:
        raise GlassrunError("Missing --problem. `glassrun list problems` shows them.")
    # Finished data describes itself, so training does not need the problem's code.
    if data_dir is not None and (data_dir / problem / MANIFEST).is_file():
        return problem
    return registry.problem(problem).name


def _evaluation_period(recipe: Recipe, reader: InputReader, steps: int | None) -> int:
    """At most 20 evaluations, and no more than cost about a twentieth of the training."""
    sizes, steps_per_epoch = recipe.data.sizes, reader._steps_per_epoch()
    cost = recipe._task.evaluation_cost * steps_per_epoch * sizes.get("eval", 0) / sizes["train"]
    epochs = recipe.hparams.epochs
    total = steps or (epochs * steps_per_epoch if epochs else 20 * _DEFAULT_STEPS)
    return 10 * math.ceil(max(total / 20, 20 * cost) / 10)


def _warn_of_other_numbering(source: Path, data: DataInfo) -> None:
    """Weights can fit in shape, and still stand for other tokens or classes."""
    run_dir = source.resolve().parents[1] if (source / STATE).is_file() else source
    manifest = RunDirectory(run_dir).assets / MANIFEST
    if manifest.is_file() and read_json(manifest)["schema_fingerprint"] != data.schema_fingerprint:
        warn(
            f"{run_dir} was trained with other features, classes or another vocabulary. Weights "
            "are taken by position, whatever token or class they stood for. To keep a "
            f"vocabulary, make the data with --vocabulary {run_dir}."
        )


def _check_monitor(recipe: Recipe, dataset: Dataset, text: str) -> None:
    """Only the loss knows its metrics, and the first evaluation may be hours away."""
    metric = Monitor.parse(text, map(results_folder, dataset.info.sizes)).metric
    evaluator = Evaluator(recipe.loss, recipe.reader(dataset.records("eval"), False), max_batches=1)
    if metric not in (results := evaluator.run(build_model(recipe.build, recipe.hparams.seed))):
        raise unknown_name("metric to monitor", metric, results.keys() - {"examples", "partial"})


def _hooks(recipe: Recipe, dataset: Dataset, options: Mapping[str, Any]) -> dict[str, Any]:
    def period(name: str) -> int | timedelta:
        return parse_period(f"--{name.replace('_', '-')}", options.get(name, 0))

    hooks: dict[str, Hook | Periodic] = {}
    evaluation = period("eval_every")
    default_splits = ["eval"] * ("eval" in dataset.info.sizes)
    for split in options.get("eval_splits", default_splits) if evaluation else ():
        reader = recipe.reader(dataset.records(split), False)
        evaluator = Evaluator(recipe.loss, reader, max_batches=options.get("eval_steps"))
        hooks[results_folder(split)] = every(evaluation, evaluator)
    watching = evaluation or _DEFAULT_STEPS
    others: dict[str, Hook | Periodic] = dict(recipe.hooks())
    kind, shape = dataset.info.kind, dataset.info.input_shape
    if isinstance(kind, ArrayKind) and len(shape) == 3 and shape[-1] in (1, 3, 4):
        others.setdefault("samples", SampleImages(kind.input_key))
    if options.get("probe"):
        # Also at the first step, so that a pattern that matches nothing fails at once.
        probes = ProbeSummaries(*options["probe"])
        others["probes"] = Periodic(period("probe_every") or watching, probes, at_first_step=True)
    for name, hook in (("histograms", Histograms()), ("profile", Profile())):
        if period(f"{name}_every"):
            others[name] = every(period(f"{name}_every"), hook)
    return hooks | {
        k: v if isinstance(v, Periodic) else every(watching, v) for k, v in others.items()
    }


def results_folder(split: str) -> str:
    """Where a split's results go. `train/` belongs to the trainer."""
    return "eval" if split == "eval" else f"eval_{split}"
