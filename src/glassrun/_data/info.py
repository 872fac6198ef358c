"""What datagen knows about finished data, and its file, `dataset.json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from glassrun._data.kinds import Kind, arrays_of, kind_from_json, kind_to_json
from glassrun._data.notation import Notation
from glassrun._data.remote import MANIFEST, local_data_dir
from glassrun._data.split_records import Part, SplitRecords, opened
from glassrun._data.spreads import Spread
from glassrun._util.errors import GlassrunError, in_command, option, unknown_name
from glassrun._util.files import StrPath, check_format, damaged, read_json, url_in
from glassrun._util.withheld import needed
from glassrun.records import Feature, Records
from glassrun.records._feature import feature_from_json, feature_to_json

DATA_FORMAT = 3
_OF_THE_FILES = {"files", "shard_bytes", "sources", "sources_digest", "definitions"}


@dataclass(frozen=True, kw_only=True)
class HoldOut:
    """How the split `eval` was taken out of the source."""

    rule: str = ""
    """Data made by one rule agrees on each example's side. It is "" if other examples count too."""
    folds: str = ""
    """For few examples, a digit for each of the training split: its fold. `eval` is fold 0."""


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """The description of a finished data set, from which a model is built. A run keeps a copy.

    `sizes` gives the number of examples in each split. `mean` and `std` are measured on the
    training split, with one value for each column of a vector or each channel of an image.
    `fingerprint` changes when the examples do. `schema_fingerprint` changes only with what gives
    them their meaning: the features, the kind and the assets.
    """

    name: str
    features: Mapping[str, Feature]
    kind: Kind | None
    assets: Path
    sizes: Mapping[str, int]
    input_shape: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    label_mean: tuple[float, ...] = ()
    label_std: tuple[float, ...] = ()
    constant: tuple[int, ...] = ()
    """The columns or channels that never vary in the training split."""
    medians: Mapping[str, float] = field(default_factory=dict)
    """For each input that is one number, a middle value that it really has."""
    spreads: Mapping[str, Spread] = field(default_factory=dict)
    """How each input's values are spread, by which `predict` knows a file that is far off."""
    class_counts: tuple[int, ...] = ()
    """The training examples of each class."""
    columns: tuple[str, ...] = ()
    """For pairs, the columns of the source that held the prompts and the answers."""
    notations: Mapping[str, Notation] = field(default_factory=dict)
    """For a table, how each column writes its numbers or its dates."""
    hold_out: HoldOut | None = None
    """It is None if the source came with its own split `eval`."""
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """In a run, the probability from which each of these classes is chosen."""
    fingerprint: str = ""
    schema_fingerprint: str = ""
    problems: tuple[str, ...] = ()
    """In a run, the names of all its problems."""
    chosen_problem: str | None = None
    """The one of them that the run was opened for, if any."""


def is_of_a_table(info: DataInfo) -> bool:
    """Whether each of its inputs is one cell."""
    kind = arrays_of(info.kind)
    return kind is not None and not any(info.features[name].shape for name in kind.input_names)


def info_to_json(info: DataInfo) -> dict[str, Any]:
    stored = {one.name: getattr(info, one.name) for one in fields(info)}
    del stored["assets"], stored["problems"], stored["chosen_problem"]
    stored["features"] = {name: feature_to_json(one) for name, one in info.features.items()}
    stored["kind"] = info.kind and kind_to_json(info.kind)
    stored["notations"] = {name: asdict(one) for name, one in info.notations.items()}
    stored["hold_out"] = info.hold_out and asdict(info.hold_out)
    return {"format": DATA_FORMAT, **stored}


def info_from_json(stored: Mapping[str, Any], assets: Path) -> DataInfo:
    known = {one.name for one in fields(DataInfo)} & stored.keys()
    values: dict[str, Any] = {
        name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        for name in known
    }
    values["features"] = {k: feature_from_json(v) for k, v in stored["features"].items()}
    values["kind"] = stored["kind"] and kind_from_json(stored["kind"])
    # Formats 1 and 2 kept only the order of a date's day and month.
    dates = getattr(values["kind"], "dates", {}).items()
    values["notations"] = {k: Notation(is_date=True, day_first=v.day_first) for k, v in dates}
    values["notations"] |= {k: Notation(**v) for k, v in stored.get("notations", {}).items()}
    values["hold_out"] = stored.get("hold_out") and HoldOut(**stored["hold_out"])
    return DataInfo(assets=assets, **values)


def read_info(path: Path, assets: Path, remedy: str) -> tuple[DataInfo, dict[str, Any]]:
    """What a `dataset.json` says of the data, and all that it holds."""
    stored = read_json(path, remedy)
    try:
        check_format(path, stored["format"], DATA_FORMAT)
        return info_from_json(stored, assets), stored
    except (KeyError, TypeError, AttributeError, ValidationError) as error:
        raise damaged(path, f"an entry is missing or wrong ({error})", remedy) from error


class Dataset:
    """The finished data of one problem, in `data_dir/problem`."""

    def __init__(self, data_dir: StrPath, problem: str) -> None:
        data_dir = url_in(data_dir) or data_dir
        self.folder = local_data_dir(data_dir, problem) / problem
        if not (self.folder / MANIFEST).is_file():
            if Path(data_dir, MANIFEST).is_file():
                above = Path(data_dir).resolve().parent
                raise GlassrunError(
                    f"{data_dir} is one problem's folder. Give {option('data_dir', str(above))}"
                )
            call = f"glassrun.datagen({problem!r}, {str(data_dir)!r})"
            command = f"glassrun datagen --problem {problem} --data-dir {data_dir}"
            raise GlassrunError(
                f"{data_dir} holds no finished data for the problem {problem!r}. If it has moved, "
                f"give {option('data_dir')}. Or make it with: "
                f"{command if in_command.get() else call}"
            )
        remedy = f"Make the data again: run datagen with {option('force', True)}."
        self.info, self.manifest = read_info(self.folder / MANIFEST, self.folder / "assets", remedy)
        if lacking := _OF_THE_FILES - self.manifest.keys():
            raise damaged(self.folder / MANIFEST, f"it lacks {sorted(lacking)}", remedy)

    def paths(self, split: str) -> list[str]:
        if split not in self.info.sizes:
            raise unknown_name("split", split, self.info.sizes)
        names = self.manifest["files"][split]
        return [needed(name) if "://" in name else str(self.folder / name) for name in names]

    def part(self, split: str) -> Part:
        return Part(self.folder, split, self.paths(split), self.info.sizes[split])

    def records(self, split: str) -> Records:
        streams = self.info.kind and self.info.kind._is_one_stream
        return (SplitRecords if streams else opened)([self.part(split)], self.info.features)
