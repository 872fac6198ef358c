"""Makes a problem's data unless it is current, in a folder that appears only when whole."""

import inspect
import logging
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from glassrun._data import freshness
from glassrun._data.choosing import chosen
from glassrun._data.info import MANIFEST, DataInfo, Dataset
from glassrun._data.problem import Problem
from glassrun._data.remote import sent_afterwards
from glassrun._data.several import disagreement
from glassrun._data.writing import digest_of, write_dataset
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
from glassrun._util.redaction import is_redacted
from glassrun._util.withheld import given_again
from glassrun.records import Records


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

    `problem` is a `Problem`, a list of them, or registered names. With names, `options` go to the
    problems' constructors. The result maps each split's name to its `Records`. When several
    problems are made in one call, the keys are `NAME/SPLIT`, and text problems share a vocabulary.

    Data that is already there is reused, unless the problem's code, options or source files have
    changed, or `force` is true. `shard_bytes` is the rough size of each file. Several processes
    may call this at once: the first does the work, and the others wait for it.
    """
    problems = chosen(problem, options)
    sharing = [
        one for one in problems if type(one).prepare_together is not Problem.prepare_together
    ]
    alone = [[one] for one in problems if type(one).prepare_together is Problem.prepare_together]
    folders: dict[str, Path] = {}
    for group in filter(None, [sharing, *alone]):
        folders |= _make(group, data_dir, force, shard_bytes, several=len(problems) > 1)
    splits: dict[str, Records] = {}
    first_of_kind: dict[type, DataInfo] = {}
    for name in (one.name for one in problems):
        dataset = Dataset(folders[name], name)
        info = dataset.info
        if cause := disagreement(first_of_kind.setdefault(type(info.kind), info), info):
            log.info(cause)
        for split in info.sizes:
            records = dataset.records(split)
            splits[f"{name}/{split}" if len(problems) > 1 else split] = records
            if info.kind:
                info.kind._prepare_reading(records, info.assets)
    return splits


def _make(
    group: list[Problem], place: StrPath, force: bool, shard_bytes: int, *, several: bool
) -> dict[str, Path]:
    """Make them all, unless all are current. Returns each one's local data directory."""
    definitions = {one.name: freshness.definition_digest(one) for one in group}
    # Problems that are made together depend on one another's definitions.
    company = digest_of(definitions, ()) if len(group) > 1 else ""
    with ExitStack() as stack:
        folders = {name: stack.enter_context(sent_afterwards(place, name)) for name in definitions}

        def are_current() -> bool:
            each = (_is_current(k, folders[k], v + company) for k, v in definitions.items())
            # A kill may have left some of the group from one making, and some from another.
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
            making = {"making": uuid.uuid4().hex} if company else {}
            with flags_as_options(flags):
                for one in group if company else ():
                    one.prepare_together(group)
                for one in group:
                    definition = definitions[one.name]
                    try:
                        _replace(one, folders[one.name], shard_bytes, definition, company, making)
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
    if is_redacted(given_again(manifest["files"])):  # Only the problem knows the whole URLs.
        return False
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
    making: Mapping[str, str],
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
        manifest = write_dataset(problem, staging, shard_bytes)
        # A problem may change itself as it runs, and is then asked again in either state.
        definitions = [one + company for one in (definition, freshness.definition_digest(problem))]
        write_json(staging / MANIFEST, {**manifest, **making, "definitions": definitions})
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
