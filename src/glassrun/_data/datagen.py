"""Makes a problem's data unless it is current, in a folder that appears only when whole."""

import inspect
import logging
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glassrun._data import freshness
from glassrun._data.choosing import chosen
from glassrun._data.info import MANIFEST, DataInfo, Dataset
from glassrun._data.own_files import ASSET_FILES, data_files, manifest_in
from glassrun._data.problem import Problem
from glassrun._data.remote import sent_afterwards
from glassrun._data.several import disagreement
from glassrun._data.splits import OwnData
from glassrun._data.writing import digest_of, write_dataset
from glassrun._util.errors import GlassrunError, flags_as_options, log, option
from glassrun._util.files import (
    TEMPORARY_SUFFIX,
    StrPath,
    make_folder,
    url_in,
    write_json,
)
from glassrun._util.folders import files_in, recover, refuse_overwriting, staging_of, swap
from glassrun._util.locks import SharedLock, holding
from glassrun._util.redaction import is_redacted
from glassrun._util.withheld import given_again
from glassrun.records import Records

_SHARD_BYTES = 64 << 20


def datagen(
    problem: Problem | str | Sequence[Problem],
    data_dir: StrPath,
    *,
    force: bool = False,
    shard_bytes: int = _SHARD_BYTES,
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
    return make_data(chosen(problem, options), data_dir, force=force, shard_bytes=shard_bytes)


def make_data(
    problems: list[Problem],
    place: StrPath,
    *,
    force: bool = False,
    shard_bytes: int = _SHARD_BYTES,
    keep_former: bool = False,
) -> dict[str, Records]:
    """With `keep_former`, data that is replaced moves to `former_of` its folder."""
    with ExitStack() as sent:
        folders = {k.name: sent.enter_context(sent_afterwards(place, k.name)) for k in problems}
        outdated = []
        for group in _groups(problems, folders):
            if force or not group.is_current():
                outdated.append(group)
                continue
            for name in group.definitions:
                log.info(f"{url_in(place) or place}/{name} is up to date.")
        with ExitStack() as cleanup, _each_notice_once():
            for name in sorted(name for group in outdated for name in group.definitions):
                make_folder(folders[name])
                cleanup.enter_context(holding(SharedLock(folders[name] / f".{name}.lock")))
                recover(folder := (folders[name] / name).resolve(), data_files)
                cleanup.callback(shutil.rmtree, staging_of(folder), ignore_errors=True)
            # Old data goes only once all the problems have been made, since any may be refused.
            replacements = []
            for group in (group for group in outdated if force or not group.is_current()):
                staged = group.stage(shard_bytes, several=len(problems) > 1)
                if not (force or keep_former):
                    group.refuse_new_split()
                for folder in staged:
                    if data_files(folder):
                        replacements.append(folder)
                    else:
                        swap(folder, staging_of(folder), data_files)
            for folder in replacements:
                former = former_of(folder) if keep_former else None
                swap(folder, staging_of(folder), data_files, keep_as=former)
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


def former_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.former{TEMPORARY_SUFFIX}")


@dataclass(frozen=True)
class _Group:
    """Problems that are made together, and so depend on one another's definitions."""

    problems: list[Problem]
    definitions: Mapping[str, str]
    data_dirs: Mapping[str, Path]

    @property
    def company(self) -> str:
        return digest_of(self.definitions, ()) if len(self.problems) > 1 else ""

    def _folder(self, name: str) -> Path:
        return (self.data_dirs[name] / name).resolve()

    def _as_stored(self) -> "_Group":
        """With the definitions that the release which made the data would have stored."""
        if all(
            manifest_in(self._folder(name)).get("format") not in (1, 2) for name in self.definitions
        ):
            return self
        then = {p.name: freshness.definition_digest(p, of_format_2=True) for p in self.problems}
        return replace(self, definitions=then)

    def refuse_new_split(self) -> None:
        """Data of formats 1 and 2 cannot be made alike again, and a run may need it as it is."""
        if (then := self._as_stored()) is self:
            return
        for name in (one.name for one in self.problems if isinstance(one, OwnData)):
            folder = self._folder(name)
            old, new = manifest_in(folder), manifest_in(staging_of(folder))
            has_same_options = then.definitions[name] + then.company in old.get("definitions", ())
            if has_same_options and old.get("fingerprint") != new["fingerprint"]:
                raise GlassrunError(
                    f"An earlier release made {folder}, and its files or its source have been "
                    "touched since. Made again it may be split otherwise, and no run that trained "
                    f"on it could resume. Choose another {option('data_dir')}, or replace it with "
                    f"{option('force', True)}."
                )

    def is_current(self) -> bool:
        dirs, then = self.data_dirs, self._as_stored()
        each = (_is_current(k, dirs[k], v + then.company) for k, v in then.definitions.items())
        # A kill may have left some of the group from one making, and some from another.
        makings = (Dataset(dirs[name], name).manifest.get("making") for name in self.definitions)
        return all(each) and len(set(makings)) == 1

    def stage(self, shard_bytes: int, *, several: bool) -> list[Path]:
        """Make each one's data under a temporary name. Returns the folders that it is meant for."""
        flags = {flag for one in self.problems for flag in inspect.signature(type(one)).parameters}
        making = {"making": uuid.uuid4().hex} if self.company else {}
        folders = []
        with flags_as_options(flags):
            for one in self.problems if self.company else ():
                one.prepare_together(self.problems)
            for one in self.problems:
                try:
                    folders.append(self._stage(one, shard_bytes, making))
                except GlassrunError as error:
                    if not several:
                        raise
                    raise GlassrunError(f"The problem {one.name!r}: {error}") from error
        return folders

    def _stage(self, problem: Problem, shard_bytes: int, making: Mapping[str, str]) -> Path:
        data_dir = self.data_dirs[problem.name]
        own = data_files(folder := self._folder(problem.name))
        _refuse_other_files(folder, own)
        if own:
            log.info(f"Replacing {folder}. To keep both, give each its own {option('data_dir')}.")
        shutil.rmtree(staging := staging_of(folder), ignore_errors=True)
        (staging / "assets").mkdir(parents=True)
        manifest = write_dataset(problem, staging, data_dir, shard_bytes)
        for path in own & {Path(source).resolve() for source in manifest["sources"]}:
            if path.suffix == ".tfrecord":
                raise GlassrunError(
                    f"The new data would replace its own source, {path}. "
                    f"Choose another {option('data_dir')}."
                )
        # A problem may change itself as it runs, and is then asked again in either state.
        states = (self.definitions[problem.name], freshness.definition_digest(problem))
        manifest |= {"definitions": [one + self.company for one in states], **making}
        write_json(staging / MANIFEST, manifest | {ASSET_FILES: files_in(staging / "assets")})
        if ASSET_FILES in manifest_in(folder):
            refuse_overwriting(folder, staging, own)
        return folder


def _groups(problems: list[Problem], data_dirs: Mapping[str, Path]) -> Iterator[_Group]:
    alone = [one for one in problems if type(one).prepare_together is Problem.prepare_together]
    sharing = [one for one in problems if not any(one is other for other in alone)]
    for group in filter(None, [sharing, *([one] for one in alone)]):
        definitions = {one.name: freshness.definition_digest(one) for one in group}
        yield _Group(group, definitions, data_dirs)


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


def _refuse_other_files(folder: Path, own: set[Path]) -> None:
    """The folder may be the user's. Hidden files, and those among the assets, are left in place."""
    known = {*own, folder / "assets"} if own else own
    entries = folder.iterdir() if folder.exists() else ()
    others = sorted(one.name for one in entries if one not in known and one.name[0] != ".")
    if others:
        raise GlassrunError(
            f"{folder} holds files that datagen did not write, such as {others[0]}. "
            f"Move them, or choose another {option('data_dir')}."
        )
