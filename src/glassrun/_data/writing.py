"""Writes a problem's examples as TFRecord shards, and works out what describes them."""

import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._data import freshness
from glassrun._data.info import DataInfo, info_to_json
from glassrun._data.origins import ORIGINS, write_origins
from glassrun._data.problem import Encoded, Problem
from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath
from glassrun._util.redaction import redacted
from glassrun._util.withheld import remember
from glassrun.records import Records, RecordWriter

_OVERHEAD = 16


def write_dataset(
    problem: Problem, folder: Path, data_dir: Path, shard_bytes: int
) -> dict[str, Any]:
    """Fill `folder` with the problem's shards and assets, and return its manifest."""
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
    info = _describe(problem, folder, files)
    # A subclass that yields other examples than its base has not said where those are from.
    origins = {split: one for split in files if (one := problem._origins(split))}
    write_origins(folder, {k: one for k, one in origins.items() if one["size"] == info.sizes[k]})
    written = [*sorted(folder.glob("*.tfrecord")), *folder.glob(ORIGINS)]
    shards = {path.name: path.stat().st_size for path in written}
    covered = tuple(f"{path}{os.sep}" for path in (*named, folder))
    sources = named | {path for path in reads.sources() if not path.startswith(covered)}
    return {
        **info_to_json(info),
        "files": {
            split: [redacted(remember(one)) if "://" in one else one for one in names]
            for split, names in files.items()
        },
        "shard_bytes": shards,
        "sources": sorted(sources),
        "sources_digest": freshness.sources_digest(sources, data_dir),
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
    examples, shards = iter(problem._records(split)), list[Path]()
    count = 0
    while (first := next(examples, None)) is not None:
        shards.append(folder / f"{split}-{len(shards):05}")
        with RecordWriter(shards[-1], problem.features) as writer:
            room = shard_bytes
            for example in itertools.chain([first], examples):
                if isinstance(example, Encoded):
                    sizes = np.cumsum(np.fromiter(map(len, example), int, len(example)) + _OVERHEAD)
                    taken = min(len(example), int(sizes.searchsorted(room)) + 1)
                    writer._write_encoded(example[:taken])
                    room -= sizes[taken - 1]
                    if taken < len(example):
                        examples = itertools.chain([Encoded(example[taken:])], examples)
                else:
                    room -= _write(writer, example, f"Example {count} of the split {split!r}")
                    count += 1
                if room <= 0:
                    break
    if not shards:
        raise GlassrunError(
            f"{type(problem).__name__} yields no examples for the split {split!r}. "
            "Check its source, or leave the split out of `splits`."
        )
    return [path.rename(f"{path}-of-{len(shards):05}.tfrecord").name for path in shards]


def _write(writer: RecordWriter, example: Mapping[str, Any], name: str) -> int:
    try:
        writer.write(example)
    except GlassrunError as error:
        raise GlassrunError(f"{name}: {error}") from error
    return sum(map(_rough_bytes, [example] if isinstance(example, bytes) else example.values()))


def _rough_bytes(value: Any) -> int:
    """A stored value's size, with its name and framing."""
    return _OVERHEAD + (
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
    if kind is not None:
        for split, records in splits.items():
            kind._check_records(split, records, folder / "assets")
        if problem._inputs_are_inferred:
            kind._warn_of_leaks(splits["train"])
    info = DataInfo(
        name=problem.name,
        features=problem.features,
        kind=kind,
        assets=folder / "assets",
        sizes={split: len(records) for split, records in splits.items()},
        **problem._described(),
    )
    stored = info_to_json(info)
    schema = digest_of([stored["features"], stored["kind"]], sorted(info.assets.rglob("*")))
    all_files = [folder / name for paths in files.values() for name in paths if "://" not in name]
    return dataclasses.replace(
        info,
        schema_fingerprint=schema,
        fingerprint=digest_of([schema, info.sizes], all_files),
        **(kind._describe(splits["train"]) if kind and "train" in splits else {}),
    )


def digest_of(settings: object, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            # Files used in place can be huge; their size and first 128 MB tell them apart.
            digest.update(str(path.stat().st_size).encode())
            for _ in range(128):
                digest.update(file.read(1 << 20))
    return digest.hexdigest()[:16]
