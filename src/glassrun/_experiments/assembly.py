"""Turns names, as the command line gives them, into a Trainer."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import nn

from glassrun._data.info import MANIFEST, info_to_json, read_info
from glassrun._data.kinds import arrays_of
from glassrun._data.own_files import ASSET_FILES, asset_files, manifest_in
from glassrun._data.readers.mixture import Mixture
from glassrun._data.readers.reader import InputReader
from glassrun._data.several import Datasets
from glassrun._data.split_records import by_problem
from glassrun._experiments.options import DEFAULT_STEPS, MIXING, TrainOptions, layered
from glassrun._experiments.problems import mixed, named_problems
from glassrun._experiments.recipe import Recipe, recipe_task, training_reader
from glassrun._experiments.watching import check_monitor, evaluation_period, hooks_of
from glassrun._runs.restart import aside
from glassrun._runs.run import Run, data_dir_of, data_places, need_recipe
from glassrun._runs.store import Store
from glassrun._tasks.hparams import HParams, with_overrides
from glassrun._torch.devices import pick_device
from glassrun._training.options import Assembly, replayed_settings
from glassrun._training.schedules import Schedule
from glassrun._training.settings import Settings
from glassrun._training.trainer import Trainer
from glassrun._util.errors import GlassrunError, option, warn
from glassrun._util.files import StrPath, atomic_file, write_json
from glassrun._util.folders import files_in, refuse_overwriting, staging_of, swap
from glassrun._util.names import find
from glassrun._util.redaction import is_redacted
from glassrun._util.settings import AtResume, marked, parse_overrides
from glassrun.records import Records


@dataclass(eq=False, kw_only=True, repr=False)
class RecipeTrainer(Trainer):
    """Stores enough in the run for its model to be rebuilt from the directory alone."""

    recipe: Recipe
    dataset: Datasets
    names: Mapping[str, Any]

    def _assembly(self) -> Assembly:
        return Assembly(
            config=lambda settings: {**self.names, **settings, "data": self.dataset.fingerprints()},
            dashboard_names={"problem": ",".join(self.dataset.each), "model": self.names["model"]},
            hparams_marked=partial(marked, type(self.recipe.hparams)),
            with_hparams=self._with_hparams,
            stored_rows=self._stored_rows,
            about_examples=self._about_examples,
            initialize=self._initialize,
            adapt=self._adapted,
            write_assets=self._write_assets,
        )

    def _stored_rows(self) -> Records | Mixture | None:
        if (kind := self.dataset.info.kind) and kind._is_one_stream:
            return None
        each = by_problem(self.dataset.records("train"))
        return each.get("") or Mixture(each)

    def _with_hparams(self, hparams: Mapping[str, Any]) -> "RecipeTrainer":
        given = {k: self.hparams[k] if is_redacted(v) else v for k, v in hparams.items()}
        data_dir, options = self.names["data_dir"], self.names["options"]
        return trainer_by_name(self.run_dir, hparams=given, data_dir=data_dir, **options)

    def _about_examples(self) -> dict[str, Any]:
        def plain_data() -> InputReader:
            records = self.dataset.records("train")
            return mixed(self.recipe.reader(records, True), records, TrainOptions())

        def plain_held_out() -> InputReader | None:
            has_split = "eval" in self.dataset.info.sizes
            return self.recipe.reader(self.dataset.records("eval"), False) if has_split else None

        data = self.recipe.data
        return {
            "plain_data": plain_data,
            "plain_held_out": plain_held_out,
            "solved": lambda model: self.recipe._solved(model, self.dataset.records("train")),
            "kind": data.kind,
            "thresholds": data.thresholds,
            "unit": data.label_std,
            "vocabulary": getattr(recipe_task(self.recipe), "vocabulary", None),
            "write_samples": getattr(recipe_task(self.recipe), "sample_lines", None),
        }

    def _forked(self, target: Store, parent: Store) -> tuple[Self, dict[str, Any], list[Path]]:
        (child, *_), own_data = super()._forked(target, parent), []
        data_dir, inside = self.names["data_dir"], parent.path.resolve()
        if Path(data_dir).is_relative_to(inside) and not target.mirror:
            folders = (one.folder.resolve() for one in self.dataset.each.values())
            own_data = [one.relative_to(inside) for one in folders]
            data_dir = target.path / own_data[0].parent  # As after `fit`, the run holds its data.
        places = data_places(data_dir, target.path)
        child.names = {**self.names, **places}
        return child, places, own_data

    def _initialize(self, model: nn.Module) -> None:
        self.recipe.initialize(model, self.dataset.records("train"))

    def _adapted(self, model: nn.Module, weights: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Weights can fit in shape, and still stand for other tokens, categories or classes."""
        run_dir = folder.resolve().parents[1]
        if not (manifest := Store(run_dir).assets / MANIFEST).is_file():
            return weights
        old, _ = read_info(manifest, manifest.parent, "Name another run.")
        if (by_name := self.recipe._renumbered(model, weights, old)) is not None:
            return by_name
        if old.schema_fingerprint != self.dataset.info.schema_fingerprint:
            advice = (
                f" To keep a vocabulary, make the data with {option('vocabulary', str(run_dir))}."
            )
            warn(
                f"{run_dir} was trained with other features, classes or another vocabulary. "
                "Weights are taken by position, whatever token or class they stood for."
                + advice
                * (arrays_of(old.kind) is None)
            )
        return weights

    def _write_assets(self, folder: Path) -> None:
        folder, source = folder.resolve(), self.dataset.info.assets
        listed = next(iter(self.dataset.each.values())).manifest.get(ASSET_FILES)
        shutil.rmtree(staging := staging_of(folder), ignore_errors=True)
        try:
            staging.mkdir()
            for name in (name for name in files_in(source) if listed is None or name in listed):
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                with (source / name).open("rb") as original, atomic_file(staging / name) as copy:
                    shutil.copyfileobj(original, copy)
            self.recipe.save_assets(staging)
            manifest = info_to_json(self.recipe.data) | {ASSET_FILES: files_in(staging)}
            write_json(staging / MANIFEST, manifest)
            if ASSET_FILES in manifest_in(folder):
                refuse_overwriting(folder, staging, asset_files(folder))
            old = aside(folder) if self.resume == "restart" else None
            swap(folder, staging, asset_files, keep_as=old)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def train(
    *,
    run_dir: StrPath,
    problem: str | Sequence[str] | None = None,
    model: str | None = None,
    hparams_set: str | None = None,
    hparams: Mapping[str, Any] | str = "",
    data_dir: StrPath | None = None,
    **options: Any,
) -> Run:
    """Train a registered model, as `glassrun train` does. Calling it again resumes.

        run = train(problem="digits", model="mlp", data_dir="data", run_dir="runs/digits")

    `problem` may be a list of names, which one model then learns together. `hparams` overrides
    the values of `hparams_set`, or the model's defaults. Pass the command's other flags as
    keywords, such as `eval_every=100`. At a resume, whatever you leave out comes from the run.
    """
    names = {"problem": problem, "model": model, "hparams_set": hparams_set, "data_dir": data_dir}
    return trainer_by_name(run_dir, hparams=hparams, **names, **options).run()


def trainer_by_name(
    run_dir: StrPath,
    fit: Mapping[str, Any] | None = None,
    /,
    *,
    problem: Any = None,
    model: Any = None,
    hparams_set: Any = None,
    hparams: Any = "",
    data_dir: Any = None,
    **options: Any,
) -> RecipeTrainer:
    """The keywords are those of `train`. `fit` is what `glassrun.fit` was asked, which is kept."""
    overrides = parse_overrides(hparams) if isinstance(hparams, str) else dict(hparams)
    for name in ("seed", "train_steps", "epochs"):
        if (value := options.pop(name, None)) is not None:
            overrides[name] = value
    stored: Mapping[str, Any] = {}
    store = Store(run_dir)
    # A full command owes nothing to an attempt that failed before its first checkpoint.
    is_blank = options.get("resume") == "restart" or not store.checkpoints.steps()
    if store.exists() and not (problem and (model or hparams_set) and is_blank):
        run = Run(run_dir)
        need_recipe(run)
        stored = run.config
        data_dir = data_dir or data_dir_of(run)
    model, hparams = resolve_hparams(model, hparams_set, overrides, stored)
    problems = named_problems(problem or stored.get("problems"), data_dir)
    if data_dir is None:
        raise GlassrunError(f"Missing {option('data_dir')}: the folder that datagen wrote.")
    for name in MIXING if len(problems) == 1 else ():
        if options.get(name) is not None:
            raise GlassrunError(
                f"{option(name)} needs several problems: {option('problem', 'a,b')}."
            )
    dataset, fit = Datasets(data_dir, problems), fit or stored.get("fit")
    if is_blank or stored.get("data", {}).get("fingerprint") != dataset.info.fingerprint:
        info = dataset.pooled_info()
    else:
        # The run's assets are the data's, and whatever its model has added. A problem that joins
        # later must not move the means that the model was built with.
        info = dataclasses.replace(
            Run(run_dir).data, sizes=dataset.info.sizes, problems=dataset.info.problems
        )
    given = layered(stored.get("options", {}), options)
    chosen = TrainOptions(**given)
    recipe = _recipe_class(model)(hparams, info)
    recipe.device = pick_device(chosen.device)
    records = dataset.records("train")
    reader = mixed(training_reader(recipe, records), records, chosen)

    steps = hparams.train_steps or (None if hparams.epochs or chosen.seconds else DEFAULT_STEPS)
    if chosen.eval_every is None:
        chosen.eval_every = given["eval_every"] = evaluation_period(recipe, reader, steps)
    chosen.monitor = chosen.monitor or recipe.monitor
    if chosen.monitor != recipe.monitor and "eval" in dataset.info.sizes:
        check_monitor(recipe, dataset, chosen.monitor)
    places = data_places(data_dir, store.path)
    kept = {k: v for k, v in given.items() if k not in marked(Settings, AtResume.FORGOTTEN)}
    return RecipeTrainer(
        recipe.build,
        recipe.loss,
        reader,
        run_dir=run_dir,
        steps=steps,
        optimizer=recipe.optimizer,
        update=recipe.update,
        scheduler=recipe.scheduler,
        schedule=Schedule(hparams.schedule, warmup=hparams.warmup_steps, hold=hparams.hold),
        hooks=hooks_of(recipe, dataset, chosen, from_the_start=bool(fit)),
        hparams=asdict(hparams),
        recipe=recipe,
        dataset=dataset,
        names={
            "problem": problems[0],
            "problems": problems,
            "model": model,
            **places,
            "options": kept,
        }
        | ({"fit": fit, "default_checkpoint": "best"} if fit else {"default_checkpoint": "latest"}),
        **{name: getattr(hparams, name) for name in replayed_settings() if hasattr(HParams, name)},
        **{field.name: getattr(chosen, field.name) for field in dataclasses.fields(Settings)},
    )


def resolve_hparams(
    model: str | None,
    hparams_set: str | None,
    overrides: Mapping[str, Any],
    stored: Mapping[str, Any] = {},
) -> tuple[str, HParams]:
    """The model's name and hparams: from the set, the model's defaults or the run, overridden."""
    if hparams_set is not None:
        owner, base = find("hparams set", hparams_set)
        model = model or owner
        if not isinstance(base, _recipe_class(model).hparams_class):
            raise GlassrunError(
                f"The hparams set {hparams_set!r} is for the model {owner!r}, not for {model!r}."
            )
    elif model is not None:
        base = _recipe_class(model).hparams_class()
    elif stored:
        model = str(stored["model"])
        kept = {
            k: v for k, v in stored["hparams"].items() if not (is_redacted(v) and k in overrides)
        }
        base = with_overrides(_recipe_class(model).hparams_class(), kept)
    else:
        raise GlassrunError(f"Missing {option('model')}. `glassrun list models` shows them.")
    return model, with_overrides(base, overrides)


def _recipe_class(model: str) -> type[Recipe]:
    found: type[Recipe] = find("model", model).recipe_class
    return found
