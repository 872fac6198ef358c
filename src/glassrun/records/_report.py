"""What `glassrun records` prints. These stream, and leave no index behind."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from glassrun._util.errors import GlassrunError
from glassrun._util.terminal import printable
from glassrun.records._column import MalformedError
from glassrun.records._files import Source, find_files
from glassrun.records._index import cached_index
from glassrun.records._sequential import payloads, runs, stored_examples
from glassrun.records._stream import Fault, Skipped, Stream
from glassrun.records._survey import Survey

_SHOWN_FAULTS, _SHOWN_VALUES, _SHOWN_CHARACTERS = 10, 8, 60
_MAGIC = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG"}


def describe(source: Source, *, skip_bad: bool, max_record_bytes: int) -> dict[str, Any]:
    files, survey, count, skipped = find_files(source), Survey(), 0, 0
    compressions = set()
    for file in files:
        index = cached_index(file)
        if index and not index.skipped.count:
            survey.add(index.survey, 0)
            count += len(index.sizes)
            compressions.add(index.compression)
            continue
        faults = Skipped()
        stream = Stream(file, max_record_bytes, faults.add if skip_bad else None)
        for run in survey.runs(stream):
            count += len(run.bounds) - 1
        faults.announce(file.path)
        skipped += faults.count
        compressions.add(stream.compression)
    features = {
        name: {
            "dtype": " or ".join(sorted(usage.kinds)) or usage.empty_kind,
            "shape": list(usage.feature(count).shape),
            "records": usage.records,
            "steps": usage.steps or None,
            "length": usage.counts or None,
            "bytes" if "bytes" in usage.kinds else "range": json_value(usage.values) or None,
        }
        for name, usage in ({} if survey.obstacle else survey.usages()).items()
    }
    return {
        "records": count,
        "skipped": skipped,
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "compression": sorted(compression or "none" for compression in compressions),
        "features": features,
    }


def description_lines(found: dict[str, Any]) -> Iterator[str]:
    def span(bounds: list[Any] | None, unit: str = "") -> str:
        ends = (f"{end:.6g}" if isinstance(end, float) else str(end) for end in bounds or ())
        return " to ".join(dict.fromkeys(ends)) + unit if bounds else ""

    yield (
        f"{found['records']} records in {found['files']} file{'s' * (found['files'] > 1)}, "
        f"{found['bytes']:,} bytes, compression: {', '.join(found['compression'])}"
    )
    if not found["features"]:
        yield "No tf.Example features."
        return
    rows = [("feature", "type", "shape", "records", "length", "values")]
    for name, one in found["features"].items():
        length = " of ".join(filter(None, [span(one["steps"], " steps"), span(one["length"])]))
        values = span(one.get("range")) or span(one.get("bytes"), " bytes")
        shape = str(tuple(one["shape"]))
        rows.append((printable(name), one["dtype"], shape, str(one["records"]), length, values))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def any_records(source: Source, *, skip_bad: bool, max_record_bytes: int) -> Iterator[Any]:
    """Each record as an example if it is one, and otherwise as bytes."""
    for _, run in runs(source, skip_bad, max_record_bytes, None):
        for row, payload in enumerate(payloads(run)):
            try:
                yield stored_examples(run._replace(bounds=run.bounds[row : row + 2]))[0] or payload
            except MalformedError:
                yield payload


def json_value(value: Any) -> Any:
    """Bytes become text if they are UTF-8, else {"base64": ...}. NaN and infinity become text."""
    if isinstance(value, dict):
        return {name: json_value(item) for name, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind == "i":
        return value.tolist()
    if isinstance(value, list | np.ndarray):
        return [json_value(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float | np.floating):
        return float(str(value)) if math.isfinite(value) else str(value)
    return value


def record_lines(number: int, record: Any) -> Iterator[str]:
    yield f"record {number}"
    if isinstance(record, bytes):
        yield f"  {_shortened(record)}"
    else:
        yield from (f"  {printable(name)}: {_shortened(record[name])}" for name in sorted(record))


def _shortened(value: Any) -> str:
    if isinstance(value, bytes):
        for magic, name in _MAGIC.items():
            if value.startswith(magic):
                return f"<{name}, {len(value):,} bytes>"
        text = json_value(value)
        shown = text if isinstance(text, str) and "\0" not in text else value
        most = _SHOWN_CHARACTERS if isinstance(shown, str) else _SHOWN_CHARACTERS // 3
        return repr(shown[:most]) + f"... ({len(value):,} bytes)" * (len(shown) > most)
    if isinstance(value, np.generic):
        return str(value)
    more = f", ... ({len(value):,} in all)" * (len(value) > _SHOWN_VALUES)
    return f"[{', '.join(map(_shortened, value[:_SHOWN_VALUES]))}{more}]"


def check_files(source: Source, *, max_record_bytes: int) -> Iterator[tuple[str, int, list[str]]]:
    """Each file's path, its count of sound records, and its first errors."""
    for file in find_files(source):
        sound, errors = 0, list[str]()

        def note(fault: Fault, path: str = file.path, errors: list[str] = errors) -> None:
            if len(errors) < _SHOWN_FAULTS:
                errors.append(str(fault.error(path)))

        try:
            for run in Stream(file, max_record_bytes, note):
                sound += len(run.bounds) - 1
        except GlassrunError as error:
            errors.append(str(error))
        yield file.path, sound, list(dict.fromkeys(errors))
