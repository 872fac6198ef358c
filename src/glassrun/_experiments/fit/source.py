"""What `fit` is given to read: which problem reads it, and whether it is still the same."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassrun._data import freshness
from glassrun._data.chats.layouts import has_chat_layout
from glassrun._data.images.folder import ImageFolder
from glassrun._data.images.pictures import is_picture
from glassrun._data.info import MANIFEST, Dataset
from glassrun._data.notation import text_of
from glassrun._data.split_names import split_named_in, visible
from glassrun._data.tables.cells import Cells, Dialect
from glassrun._data.tables.values import arrow
from glassrun._experiments.fit.own_data import recover_data
from glassrun._runs.run import Run, data_dir_of, run_store
from glassrun._serving.predict.file_types import holds_records, refuse_remote_file
from glassrun._util.errors import GlassrunError, import_extra, log, option, silenced
from glassrun._util.files import StrPath
from glassrun._util.redaction import redacted
from glassrun.records._files import is_url

SOURCES = ("source", "eval_source", "test_source")
A_FRAME = "a DataFrame"
_ROWS_TO_TELL_BY = 10


def as_file(source: Any, path: Path) -> StrPath:
    """A data frame is saved at `path`, without its index."""
    if isinstance(source, str | os.PathLike):
        return source
    if not hasattr(source, "itertuples"):
        raise GlassrunError(
            "fit reads a file, a folder or a pandas DataFrame, and was given a "
            f"{type(source).__name__}. Save it first, as with numpy.savez."
        )
    names, columns = [*map(str, source.columns)], []
    if len(set(names)) < len(names):
        raise GlassrunError(f"The DataFrame has two columns named {max(names, key=names.count)!r}.")
    for _, values in source.items():
        try:
            column = arrow().array(values)
        except (arrow().ArrowInvalid, arrow().ArrowTypeError):  # It mixes types.
            column = None
        if column is None or isinstance(column, arrow().ExtensionArray | arrow().DictionaryArray):
            column = arrow().array([str(text_of(one)) for one in values])
        columns.append(column)
    import_extra("pyarrow.parquet", "tables").write_table(arrow().table(columns, names), path)
    return path


def content_digest(sources: Iterable[StrPath], run_dir: Path) -> str | None:
    """Of the files that may be data. None if a source is no file or folder on this machine."""
    digest = hashlib.sha256()
    for top in map(Path, sources):
        if not top.exists():
            return None
        found = ImageFolder(top)
        named = (
            f
            for f in found.others
            if f == top or split_named_in(f.name)[0] or ".tfrecord" in f.name
        )
        for file in (*found.files, *named):
            if not file.resolve().is_relative_to(run_dir.resolve()):
                with file.open("rb") as content:
                    digest.update(os.fsencode(file.relative_to(top)))
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]


def check_same_request(run: Run, asked: Mapping[str, Any], sources: list[StrPath]) -> None:
    place = run_store(run).location
    advice = (
        f"Choose another {option('run_dir')}, or start afresh with {option('resume', 'restart')}."
    )
    if "fit" not in run.config:
        raise GlassrunError(f"{place} holds a run that fit did not make. {advice}")
    before, asked = redacted(run.config["fit"]["asked"]), redacted(asked)
    old, new = before["source"], asked["source"]
    is_comparable = bool(run.config["fit"].get("digest"))
    moved = [k for k in SOURCES if _may_have_moved(before.get(k), asked.get(k), is_comparable)]
    for name in sorted(before.keys() | asked.keys()):
        if before.get(name) != asked.get(name) and name not in moved:
            raise GlassrunError(
                f"{place} was fitted with {name} {before.get(name)!r}, not "
                f"{asked.get(name)!r}. {advice}"
            )
    recover_data(run_store(run), run.config["problem"])
    if _has_changed(run, sources, bool(moved) or A_FRAME in asked.values()):
        raise GlassrunError(
            f"The data in {new} has changed since {place} was fitted. {advice} With a new "
            f"{option('run_dir')}, {option('warm_start', place)} keeps what was learnt. To go on "
            "with the old data, which the run holds, use `train` in place of `fit`."
        )
    if "source" in moved:
        log.info(f"{old} seems to have moved to {new}. The run keeps to the data that it holds.")


def _may_have_moved(old: str | None, new: str | None, is_comparable: bool) -> bool:
    """A copy counts too, if its content can be compared."""
    if not (old and new) or old == new or Path(old).name != Path(new).name or is_url(old):
        return False
    return (is_comparable and Path(new).exists()) or not Path(old).exists()


def _has_changed(run: Run, sources: list[StrPath], is_elsewhere: bool) -> bool:
    """Sizes and times spare the reading. They decide alone for a run that stored no digest."""
    dataset = Dataset(data_dir_of(run), run.config["problem"])
    stored, made_from = run.config["fit"].get("digest"), dataset.manifest["sources"]
    touched = dataset.manifest["sources_digest"] != freshness.sources_digest(
        made_from, dataset.folder.parent
    )
    if not stored and sources and all(Path(one).is_file() for one in sources):
        # Its digest of times also covers the files that lay beside these.
        made = (dataset.folder / MANIFEST).stat().st_mtime
        touched &= any(Path(one).stat().st_ctime > made for one in sources)
    if not stored:
        return touched and any(Path(one).exists() for one in made_from)
    return (touched or is_elsewhere) and content_digest(sources, run.path) not in (None, stored)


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
    with suppress(GlassrunError), silenced():  # Whichever problem reads it will say all that.
        for _, row in itertools.islice(Cells(path, dialect).objects(), _ROWS_TO_TELL_BY):
            if isinstance(row, dict) and has_chat_layout(row):
                return "label" not in row
    return False
