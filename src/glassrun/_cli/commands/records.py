"""`glassrun records info | show | verify`"""

import json
import sys
from typing import Annotated

import typer
from typer import Option

from glassrun._cli.app import app
from glassrun._util.errors import GlassrunError
from glassrun._util.redaction import redacted

records = typer.Typer(help="Look into TFRecord files.", no_args_is_help=True)
app.add_typer(records, name="records")

Source = Annotated[list[str], typer.Argument(help="Files, folders, globs, name@N or URLs.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Pass over damaged records, and count them.")]
Limit = Annotated[int, Option("--max-record-bytes", min=0, help="Refuse larger records.")]
_LIMIT = 256 << 20


@records.command()
def info(
    source: Source,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    skip_bad: SkipBad = False,
    limit: Limit = _LIMIT,
) -> None:
    """Count the records, and list their features with types, lengths and ranges."""
    from glassrun.records._report import describe, description_lines

    found = describe(source, skip_bad=skip_bad, max_record_bytes=limit)
    print(json.dumps(found) if as_json else "\n".join(description_lines(found)))


@records.command()
def show(
    source: Source,
    count: Annotated[
        int | None, Option("--count", "--limit", "-n", min=0, help="Default: 5; with --json, all.")
    ] = None,
    start: Annotated[int, Option(min=0, help="The first record to show.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print whole values, as JSON lines.")] = False,
    skip_bad: SkipBad = False,
    limit: Limit = _LIMIT,
) -> None:
    """Print records: shortened for reading, or whole as JSON lines."""
    from itertools import islice

    from glassrun.records._report import any_records, json_value, record_lines

    count = count if count is not None or as_json else 5
    found = any_records(source, skip_bad=skip_bad, max_record_bytes=limit)
    for number, record in islice(enumerate(found), start, None if count is None else start + count):
        print(
            json.dumps(json_value(record)) if as_json else "\n".join(record_lines(number, record))
        )


@records.command()
def verify(source: Source, limit: Limit = _LIMIT) -> None:
    """Check every checksum, whatever is cached. The status is 1 if any file is damaged."""
    from glassrun.records._report import check_files

    damaged = files = 0
    for path, sound, errors in check_files(source, max_record_bytes=limit):
        for error in errors:
            print(error, file=sys.stderr)
        print(f"{redacted(str(path))}: {'damaged' if errors else 'ok'}, {sound:,} sound records")
        damaged, files = damaged + bool(errors), files + 1
    if damaged:
        raise GlassrunError(
            f"{damaged} of {files} files {'is' if damaged == 1 else 'are'} damaged."
        )
