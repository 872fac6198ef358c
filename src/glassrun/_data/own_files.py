"""Which files of a data folder, or of a run's assets, glassrun wrote."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassrun._data.remote import MANIFEST
from glassrun._data.writing import digest_of
from glassrun._util.files import DamagedFileError, read_json
from glassrun._util.folders import files_in

ASSET_FILES = "asset_files"  # An entry of the manifest, which older ones lack.
_SHARD = r".+-\d{5}-of-\d{5}\.tfrecord"
_CACHE = rf"\.?{_SHARD}\.(index|plain|[0-9a-f]{{16}}\.ids(\.lock)?)(\.\d+-\d+\.partial)?"
_PRETRAINED = r"[^.].*\.(json|safetensors|txt|model)"


def manifest_in(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, DamagedFileError):
        return read_json(folder / MANIFEST)
    return {}


def data_files(folder: Path) -> set[Path]:
    manifest = manifest_in(folder)
    if "shard_bytes" in manifest:
        shards = {folder / name for name in manifest["shard_bytes"]}
    else:
        shards = _named(folder, _SHARD)
    # With neither shards nor assets beside it, a dataset.json is another program's.
    is_ours = "shard_bytes" in manifest or shards or (folder / "assets").is_dir()
    if not (is_ours and (folder / MANIFEST).is_file()):
        return set()
    assets = {folder / "assets" / name for name in _asset_names(folder / "assets", manifest)}
    return {folder / MANIFEST, *shards, *assets, *_named(folder / ".glassrun", _CACHE)}


def asset_files(folder: Path) -> set[Path]:
    """Those of a run's `assets/`."""
    if (names := manifest_in(folder).get(ASSET_FILES)) is None:
        return {folder / MANIFEST, *_named(folder / "pretrained", _PRETRAINED)}
    return {folder / name for name in (MANIFEST, *names)}


def _asset_names(assets: Path, manifest: dict[str, Any]) -> list[str]:
    """Without a list, the fingerprint can still tell that nothing was added."""
    if ASSET_FILES in manifest:
        return list(manifest[ASSET_FILES])
    schema = [manifest.get("features"), manifest.get("kind")]
    as_written = digest_of(schema, sorted(assets.rglob("*"))) == manifest.get("schema_fingerprint")
    return files_in(assets) if as_written else []


def _named(folder: Path, pattern: str) -> set[Path]:
    return {path for path in folder.glob("*") if re.fullmatch(pattern, path.name)}
