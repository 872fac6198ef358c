"""Writes a problem's examples as TFRecord shards, in a folder that appears only when whole."""

import dataclasses
import hashlib
import inspect
import itertools
import json
import logging
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from glassrun._datasets import freshness
from glassrun._datasets.choosing import chosen
from glassrun._datasets.info import MANIFEST, DataInfo, Dataset, info_to_json
from glassrun._datasets.problem import Problem
from glassrun._datasets.remote import sent_afterwards
from glassrun._datasets.several import disagreement
from glassrun._util.errors import GlassrunError, flags_as_options, log, option
from glassrun._util.files import (
    TEMPORARY_SUFFIX,
    DamagedFileError,
    StrPath,
    make_folder,
    sync_directory,
    url_in,
    write_json,
)
from glassrun._util.locks import SharedLock, holding
from glassrun.records import Records, RecordWriter


def datagen(
    problem: Problem | str | Sequence[Problem],
    data_dir: StrPath,
    *,
    force: bool = False,
    shard_bytes: int = 64 << 20,
    **options: Any,
) -> dict[str, Records]:
    """Write the problem's splits under `data_dir/problem.name`, and return them.

        datagen("table", "data", source="prices.csv", label="price")
        datagen("web=text,code=text", "data", source={"web": "web.txt", "code": "src"})

    A problem that is given by its registered name takes its `options` here. Several problems of
    text get one vocabulary, and their splits are returned as `NAME/SPLIT`. Finished data is reused
    unless `force` is set, or the problem's code, options or source files have changed. Processes
    that ask at once take turns, and only the first does the work.
    """
    problems = chosen(problem, options)
    sharing = [one for one in problems if type(one).prepare_with is not Problem.prepare_with]
    alone = [[one] for one in problems if type(one).prepare_with is Problem.prepare_with]
    folders: dict[str, Path] = {}
    for group in filter(None, [sharing, *alone]):
        folders |= _make(group, data_dir, force, shard_bytes, several=len(problems) > 1)
    splits: dict[str, Records] = {}
    first_of_kind: dict[type, DataInfo] = {}
    for name in (one.name for one in problems):
        info = (dataset := Dataset(folders[name], name)).info
        if cause := disagreement(first_of_kind.setdefault(type(info.kind), info), info):
            log.info(cause)
        for split in info.sizes:
            records = splits[f"{name}/{split}" if problems[1:] else split] = dataset.records(split)
            if info.kind:
                info.kind._prepare_reading(records, info.assets)
    return splits


def _make(
    group: list[Problem], place: StrPath, force: bool, shard_bytes: int, *, several: bool
) -> dict[str, Path]:
    """Make them all, unless all are current. Returns each one's local data directory."""
    definitions = {one.name: freshness.definition_digest(one) for one in group}
    company = _digest(definitions, ()) if group[1:] else ""
    with ExitStack() as stack:
        folders = {name: stack.enter_context(sent_afterwards(place, name)) for name in definitions}

        def are_current() -> bool:
            each = (_is_current(k, folders[k], v + company) for k, v in definitions.items())
            # A kill may have come between two of them.
            makings = (Dataset(folders[name], name).manifest.get("making") for name in folders)
            return not force and all(each) and len(set(makings)) == 1

        if are_current():
            for name in folders:
                log.info(f"{url_in(place) or place}/{name} is up to date.")
            return folders
        with ExitStack() as locks, _each_notice_once():
            for name in sorted(folders):
                make_folder(folders[name])
                locks.enter_context(holding(SharedLock(folders[name] / f".{name}.lock")))
            if are_current():
                return folders
            flags = {flag for one in group for flag in inspect.signature(type(one)).parameters}
            together = {"making": uuid.uuid4().hex} if company else {}
            with flags_as_options(flags):
                for one in group if company else ():
                    one.prepare_with(group)
                for one in group:
                    definition = definitions[one.name]
                    try:
                        _replace(one, folders[one.name], shard_bytes, definition, company, together)
                    except GlassrunError as error:
                        if not several:
                            raise
                        raise GlassrunError(f"The problem {one.name!r}: {error}") from error
    return folders


@contextmanager
def _each_notice_once() -> Iterator[None]:
    """A problem may read a file several times, and each reading says what it assumed."""
    said = Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
        said[record.getMessage()] += 1
        return said[record.getMessage()] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _is_current(name: str, data_dir: Path, definition: str) -> bool:
    if not (data_dir / name / MANIFEST).is_file():
        return False
    manifest = Dataset(data_dir, name).manifest
    for file, size in manifest["shard_bytes"].items():
        shard = data_dir / name / file
        if not shard.is_file() or shard.stat().st_size != size:
            return False
    # Raw files are often deleted once converted, which is no reason to give up the data.
    sources_gone = not any(Path(source).exists() for source in manifest["sources"])
    return definition in manifest["definitions"] and (
        sources_gone
        or manifest["sources_digest"] == freshness.sources_digest(manifest["sources"], data_dir)
    )


def _replace(
    problem: Problem,
    data_dir: Path,
    shard_bytes: int,
    definition: str,
    company: str,
    together: Mapping[str, str],
) -> None:
    folder = data_dir / problem.name
    _refuse_other_files(folder)
    if (folder / MANIFEST).is_file():
        log.info(f"Replacing {folder}. To keep both, give each its own {option('data_dir')}.")
    staging = data_dir / f".{problem.name}{TEMPORARY_SUFFIX}"
    outdated = data_dir / f".{problem.name}.old{TEMPORARY_SUFFIX}"
    for leftover in (staging, outdated):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        (staging / "assets").mkdir(parents=True)
        manifest = _build(problem, staging, shard_bytes)
        # A problem may change itself as it runs, and is then asked again in either state.
        definitions = [one + company for one in (definition, freshness.definition_digest(problem))]
        write_json(staging / MANIFEST, {**manifest, **together, "definitions": definitions})
        if folder.exists():
            folder.rename(outdated)
        staging.rename(folder)
        sync_directory(data_dir)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(outdated, ignore_errors=True)


def _refuse_other_files(folder: Path) -> None:
    others = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if MANIFEST in others:
        try:
            shards = set(Dataset(folder.parent, folder.name).manifest["shard_bytes"])
        except DamagedFileError:
            shards = {path.name for path in folder.glob("*-?????-of-?????.tfrecord")}
        ours = {MANIFEST, "assets", *shards}
        others = [name for name in others if name not in ours and not name.startswith(".")]
    if others:
        raise GlassrunError(
            f"{folder} holds files that datagen did not write, such as {others[0]}. "
            f"Move them, or choose another {option('data_dir')}."
        )


def _build(problem: Problem, folder: Path, shard_bytes: int) -> dict[str, Any]:
    """Fill `folder`, and return its manifest."""
    named = freshness.named_paths(problem)
    files: dict[str, list[str]] = {}
    with freshness.watch_reads() as reads:
        problem.prepare(folder / "assets")
        _check_definition(problem)
        for split in problem.splits:
            existing = problem.existing(split)
            if existing is None:
                files[split] = _write_split(problem, split, folder, shard_bytes)
            else:
                files[split] = [_absolute(path) for path in existing]
                named.update(path for path in files[split] if "://" not in path)
    shards = {path.name: path.stat().st_size for path in sorted(folder.glob("*.tfrecord"))}
    covered = tuple(f"{path}{os.sep}" for path in (*named, folder))
    sources = named | {path for path in reads.sources() if not path.startswith(covered)}
    return {
        **info_to_json(_describe(problem, folder, files)),
        "files": files,
        "shard_bytes": shards,
        "sources": sorted(sources),
        "sources_digest": freshness.sources_digest(sources, folder.parent),
    }


def _absolute(path: StrPath) -> str:
    return str(path) if "://" in str(path) else str(Path(path).absolute())


def _check_definition(problem: Problem) -> None:
    if not getattr(problem, "features", None):
        raise GlassrunError(
            f"{type(problem).__name__} has no features. Give it, for example, "
            'features = {"x": glassrun.Feature("float32", (4,))}.'
        )
    if problem.kind is not None:
        problem.kind.check(problem.features)


def _write_split(problem: Problem, split: str, folder: Path, shard_bytes: int) -> list[str]:
    numbered = enumerate(problem._records(split))
    shards: list[Path] = []
    for first in numbered:
        shards.append(folder / f"{split}-{len(shards):05}")
        _write_shard(problem, split, itertools.chain([first], numbered), shards[-1], shard_bytes)
    if not shards:
        raise GlassrunError(
            f"{type(problem).__name__} yields no examples for the split {split!r}. "
            "Check its source, or leave the split out of `splits`."
        )
    return [path.rename(f"{path}-of-{len(shards):05}.tfrecord").name for path in shards]


def _write_shard(
    problem: Problem,
    split: str,
    numbered: Iterable[tuple[int, Mapping[str, Any] | bytes]],
    path: Path,
    shard_bytes: int,
) -> None:
    with RecordWriter(path, problem.features) as writer:
        for number, example in numbered:
            try:
                writer.write(example)
            except GlassrunError as error:
                raise GlassrunError(f"Example {number} of the split {split!r}: {error}") from error
            values = [example] if isinstance(example, bytes) else example.values()
            shard_bytes -= sum(map(_rough_bytes, values))
            if shard_bytes <= 0:
                break


def _rough_bytes(value: Any) -> int:
    """A stored value's size, with its name and framing."""
    return 16 + (
        len(value) if isinstance(value, bytes | str | list) else getattr(value, "nbytes", 0)
    )


def _describe(problem: Problem, folder: Path, files: Mapping[str, list[str]]) -> DataInfo:
    kind = problem.kind
    splits = {
        split: Records(
            [name if "://" in name else folder / name for name in paths], problem.features
        )
        for split, paths in files.items()
    }
    for split, records in splits.items():
        if kind is not None:
            kind._check_records(split, records, folder / "assets")
    if kind is not None and problem._inputs_are_inferred:
        kind._warn_of_leaks(splits["train"])
    info = DataInfo(
        name=problem.name,
        features=problem.features,
        kind=kind,
        assets=folder / "assets",
        sizes={split: len(records) for split, records in splits.items()},
    )
    stored = info_to_json(info)
    schema = _digest([stored["features"], stored["kind"]], sorted(info.assets.rglob("*")))
    all_files = [folder / name for paths in files.values() for name in paths if "://" not in name]
    return dataclasses.replace(
        info,
        schema_fingerprint=schema,
        fingerprint=_digest([schema, info.sizes], all_files),
        **(kind._describe(splits["train"]) if kind and "train" in splits else {}),
    )


def _digest(settings: object, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            # Files used in place can be huge; their size and first 128 MB tell them apart.
            digest.update(str(path.stat().st_size).encode())
            for _ in range(128):
                digest.update(file.read(1 << 20))
    return digest.hexdigest()[:16]
