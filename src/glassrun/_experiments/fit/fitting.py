"""`fit`: datagen, a choice of model, and training, all in one run directory."""

import itertools
import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat

from glassrun._data import freshness
from glassrun._data.chats.layouts import has_chat_layout
from glassrun._data.datagen import make_data
from glassrun._data.images.folder import ImageFolder
from glassrun._data.images.pictures import is_picture
from glassrun._data.info import Dataset
from glassrun._data.split_names import split_named_in, visible
from glassrun._data.tables.cells import Cells, Dialect
from glassrun._experiments.assembly import RecipeTrainer, trainer_by_name
from glassrun._experiments.fit import plans
from glassrun._experiments.fit.own_data import delete_former_data, recover_data, replacing_data
from glassrun._experiments.fit.scores import summary
from glassrun._runs.run import Run, data_dir_of, run_store
from glassrun._runs.store import Store
from glassrun._serving.predict.file_types import holds_records, refuse_remote_file
from glassrun._torch.devices import pick_device
from glassrun._training.settings import Resume
from glassrun._util import names
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.files import StrPath
from glassrun._util.redaction import redacted
from glassrun._util.settings import checked, construct, parse_overrides
from glassrun.records._files import is_url

_FEWEST_MISTAKES = 10
_SIDE_FROM_SCRATCH = 64
_ROWS_TO_TELL_BY = 10


def fit(
    source: StrPath,
    *,
    run_dir: StrPath,
    label: str | Sequence[str] | None = None,
    pretrained: StrPath | None = None,
    seconds: float | None = None,
    hparams: Mapping[str, Any] | str = "",
    device: str | torch.device | None = None,
    resume: Resume = "auto",
    recompute: bool | None = None,
    **options: Any,
) -> Run:
    """Choose a model for a table, chats, a folder of images, arrays or records, and train it.

        run = fit("customers.csv", label="churned", run_dir="runs/churn")
        run = fit("pairs.csv", prompt="article", answer="summary", run_dir="runs/summaries")

    `label` is the column to predict, or a list of them. `pretrained` is a model on the Hugging
    Face hub, a folder, or "none" to train from scratch. `seconds` is roughly the most time to
    take, and `hparams` overrides the chosen settings. `recompute` saves memory, as the `Trainer`'s
    does. Other keywords go to the problem that reads the source, such as `ignore="id"`.

    Calling it again resumes, and `resume="restart"` deletes the run and starts afresh. `load`,
    `predict` and `serve` use the run's best weights.
    """
    run = fit_without_summary(
        source,
        run_dir,
        label=label,
        pretrained=pretrained,
        seconds=seconds,
        hparams=hparams,
        device=device,
        resume=resume,
        recompute=recompute,
        options=options,
    )
    log.info(summary(run, device))
    return run


def fit_without_summary(
    source: StrPath,
    run_dir: StrPath,
    *,
    label: str | Sequence[str] | None,
    pretrained: StrPath | None,
    seconds: float | None,
    hparams: Mapping[str, Any] | str,
    device: str | torch.device | None,
    resume: str,
    recompute: bool | None,
    options: Mapping[str, Any],
) -> Run:
    started, store = time.monotonic(), Store(run_dir)
    seconds = checked("argument", "seconds", seconds, PositiveFloat | None)
    resume = checked("argument", "resume", resume, Resume)
    overrides = parse_overrides(hparams) if isinstance(hparams, str) else dict(hparams)
    if not isinstance(source, str | os.PathLike):
        raise GlassrunError(
            f"fit reads a file or a folder, and was given a {type(source).__name__}. Save it "
            "first, with DataFrame.to_parquet or numpy.savez."
        )
    if label is not None:
        labels = label if isinstance(label, list | tuple) else [label]
        options = {**options, "label": ",".join(map(str, labels))}
    place = str(source) if is_url(str(source)) else str(Path(source).resolve())
    asked = {"source": place, "pretrained": pretrained, **options}
    asked = json.loads(json.dumps(asked, default=str))

    if store.exists() and resume != "restart" and store.checkpoints.steps():
        _check_same_request(run := Run(run_dir), asked)
        limits = {"device": device, "seconds": seconds, "resume": resume, "recompute": recompute}
        if seconds == run.config["fit"]["seconds"]:
            del limits["seconds"]  # The run has what was left of them after datagen.
        return _train(trainer_by_name(run_dir, hparams=overrides, **limits))

    from_scratch = pretrained is not None and str(pretrained).lower() == "none"
    if (name := problem_of(source, options)) == "chats" and pretrained is not None:
        if from_scratch:
            raise GlassrunError(
                "Chats need a pretrained model. To learn pairs from scratch, train the model "
                "transformer on the problem translate."
            )
        options = {**options, "pretrained": str(pretrained)}
    with replacing_data(store, name):
        _make_data(name, source, store, options, from_scratch)
        left = seconds and max(seconds - (time.monotonic() - started), seconds / 2)
        wishes = plans.Wishes(
            pretrained=None if pretrained is None or from_scratch else str(pretrained),
            from_scratch=from_scratch,
            seconds=seconds,
            device=pick_device(device),
            hparams=overrides,
        )
        plan = plans.choose(Dataset(store.own_data, name), wishes)
        log.info(plan.reason)
        trainer = trainer_by_name(
            run_dir,
            {"asked": asked, "seconds": seconds, "tuning": overrides.get("tuning")},
            problem=name,
            model=plan.model,
            hparams=plan.hparams,
            data_dir=store.own_data,
            device=device,
            resume=resume,
            recompute=recompute,
            seconds=left and float(f"{max(left - plan.setup, left / 4):.4g}"),
            **plan.options,
        )
        return _train(trainer)


def _make_data(
    name: str, source: StrPath, store: Store, options: Mapping[str, Any], from_scratch: bool
) -> None:
    if name == "image_folder" and store.path.resolve().is_relative_to(Path(source).resolve()):
        raise GlassrunError(f"{store.path} would be a class of {source}. Put the run elsewhere.")
    if name == "image_folder" and "label" in options:
        raise GlassrunError(f"A picture's class is its folder's name. Leave out {option('label')}.")
    if name == "tfrecords":  # The run holds its own data.
        options = {"copy_records": True, **options}
    if from_scratch and name in ("image_folder", "tfrecords"):
        options = {"max_image_size": _SIDE_FROM_SCRATCH, **options}
    problem = construct("option", names.find("problem", name), {"source": str(source), **options})
    splits = make_data([problem], store.own_data, keep_former=True)
    log.info(", ".join(f"{split}: {len(one):,} examples" for split, one in splits.items()) + ".")


def _train(trainer: RecipeTrainer) -> Run:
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
    return Run(trainer.run_dir)


def problem_of(source: StrPath, options: Mapping[str, Any]) -> str:
    """The name of the problem that reads it."""
    path = Path(source)
    if is_url(str(source)):
        refuse_remote_file(str(source))
    if is_url(str(source)) or (not path.exists() and any(mark in path.name for mark in "*?@[")):
        return "tfrecords"
    if not path.exists():
        raise GlassrunError(f"{source} does not exist. Name a table, a .npz file or a folder.")
    if path.is_dir():
        files = [one for one in visible(path) if one.is_file() and not is_picture(one)]
        named = [one for one in files if split_named_in(one.name)[0] == "train"]
        if not named and (found := ImageFolder(path)).files:
            return "image_folder"
        if not named:
            return "tfrecords" if any(map(holds_records, found.others[:100])) else "table"
        path = named[0]
    if is_picture(path):
        raise GlassrunError(f"{path} is one picture. Name a folder with a folder for each class.")
    if path.suffix.lower() in (".npz", ".npy"):
        return "arrays"
    if holds_records(path):
        return "tfrecords"
    names_pairs = bool(options.keys() & {"prompt", "answer"})
    return "chats" if names_pairs or _holds_chats(path, options) else "table"


def _holds_chats(path: Path, options: Mapping[str, Any]) -> bool:
    """A label, given or in a column of that name, makes it a table."""
    if "label" in options or "no_header" in options:
        return False
    dialect = Dialect(encoding=options.get("encoding"), sheet=options.get("sheet"), prose=True)
    with suppress(GlassrunError), _silenced():  # Whichever problem reads it will say all that.
        for _, row in itertools.islice(Cells(path, dialect).objects(), _ROWS_TO_TELL_BY):
            if isinstance(row, dict) and has_chat_layout(row):
                return "label" not in row
    return False


@contextmanager
def _silenced() -> Iterator[None]:
    def drop(record: object) -> bool:
        return False

    log.addFilter(drop)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.removeFilter(drop)


def _check_same_request(run: Run, asked: Mapping[str, Any]) -> None:
    advice = (
        f"Choose another {option('run_dir')}, or start afresh with {option('resume', 'restart')}."
    )
    place = run_store(run).location
    if "fit" not in run.config:
        raise GlassrunError(f"{place} holds a run that fit did not make. {advice}")
    before, asked = redacted(run.config["fit"]["asked"]), redacted(asked)
    old, new = before["source"], asked["source"]
    if old != new and Path(old).name == Path(new).name and not (is_url(old) or Path(old).exists()):
        log.info(f"{old} seems to have moved to {new}. The run keeps to the data that it holds.")
        asked = {**asked, "source": old}
    for name in sorted(before.keys() | asked.keys()):
        if before.get(name) != asked.get(name):
            raise GlassrunError(
                f"{place} was fitted with {name} {before.get(name)!r}, not "
                f"{asked.get(name)!r}. {advice}"
            )
    recover_data(run_store(run), run.config["problem"])
    data_dir = data_dir_of(run)
    dataset = Dataset(data_dir, run.config["problem"])
    manifest, data_dir = dataset.manifest, dataset.folder.parent
    changed = manifest["sources_digest"] != freshness.sources_digest(manifest["sources"], data_dir)
    if changed and Path(asked["source"]).exists():
        warn(
            f"{asked['source']} has changed, and the run goes on with the data that it holds. "
            f"{advice}"
        )
