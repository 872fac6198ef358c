"""Tells TFRecords from the other files that a user may name."""

from pathlib import Path

from glassrun._util.errors import GlassrunError
from glassrun.records._column import HEADER
from glassrun.records._kernel import kernel

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet"}


def refuse_remote_file(url: str) -> None:
    """A URL is read as records, unless its name shows that it holds something else."""
    suffixes = {suffix.lower() for suffix in Path(url.partition("?")[0]).suffixes}
    others = {*_TABLE_SUFFIXES, ".xlsx", ".xls", ".ods", ".npz", ".npy", ".jpg", ".jpeg", ".png"}
    if suffixes & others and ".tfrecord" not in url:
        raise GlassrunError(f"Only TFRecords are read from a URL. Download {url} first.")


def holds_records(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(HEADER)
    compressed = start[:2] in (b"\x1f\x8b", b"x\x01", b"x\x9c", b"x\xda")
    named_as_table = bool(_TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes})
    return kernel.find_header(start) == 0 or (
        (compressed or ".tfrecord" in path.name) and not named_as_table
    )
