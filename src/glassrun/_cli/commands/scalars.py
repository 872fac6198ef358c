"""`glassrun scalars`"""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from glassrun._cli.app import app
from glassrun._util.errors import GlassrunError, unknown_name
from glassrun._util.spreadsheet import csv_cell

if TYPE_CHECKING:
    from glassrun.summary import Scalars

COLUMNS = ("run", "tag", "step", "value", "wall_time")
Point = tuple[str, str, int, float, float]


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PLOT = "plot"


@app.command()
def scalars(
    logdir: Annotated[Path, typer.Argument(help="A log directory or an event file.")],
    tag: Annotated[
        list[str] | None, typer.Option(help="Only this tag. * matches any text. Repeatable.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="Default: plot on a terminal, otherwise csv.")
    ] = None,
    purge: Annotated[
        bool, typer.Option(help="Leave out values that a resume has replaced.")
    ] = True,
    follow: Annotated[bool, typer.Option(help="Keep showing new values, until Ctrl-C.")] = False,
) -> None:
    """Print every scalar as CSV or JSON lines, or draw the curves in the terminal."""
    from glassrun.summary import read_events

    format = format or (Format.PLOT if sys.stdout.isatty() else Format.CSV)
    tags = tag or None
    if format is Format.PLOT:
        _plot(logdir, tags, purge, follow)
    elif follow:
        events = read_events(logdir, tags, purge, follow=True)
        points = (
            (e.run, e.tag, e.step, e.value, e.wall_time) for e in events if e.kind == "scalar"
        )
        _print(points, format, flush=True)
    else:
        _print(_points(_read_some(logdir, tags, purge)), format, flush=False)


def _read_some(logdir: Path, tags: list[str] | None, purge: bool) -> "Scalars":
    from glassrun.summary import read_scalars

    if found := read_scalars(logdir, tags, purge):
        return found
    if tags and (present := read_scalars(logdir, None, purge)):
        raise unknown_name("tag", tags[0], {tag for run in present.values() for tag in run})
    raise GlassrunError(f"{logdir} holds no scalars. They are in files named *tfevents*.")


def _points(found: "Scalars") -> Iterator[Point]:
    for run, tags in found.items():
        for tag, series in tags.items():
            columns = series.steps.tolist(), series.values.tolist(), series.wall_times.tolist()
            for step, value, wall_time in zip(*columns, strict=True):
                yield run, tag, step, value, wall_time


def _print(points: Iterable[Point], format: Format, flush: bool) -> None:
    cell = cache(csv_cell)
    if format is Format.CSV:
        print(",".join(COLUMNS))
    for run, tag, step, *numbers in points:
        if format is Format.CSV:
            print(f"{cell(run)},{cell(tag)},{step},{numbers[0]},{numbers[1]}")
        else:
            # JSON has no NaN or infinity, so they go as the strings that TensorBoard sends.
            cells = [number if math.isfinite(number) else json.dumps(number) for number in numbers]
            print(json.dumps(dict(zip(COLUMNS, (run, tag, step, *cells), strict=True))))
        if flush:
            sys.stdout.flush()


def _plot(logdir: Path, tags: list[str] | None, purge: bool, follow: bool) -> None:
    from rich.console import Console

    from glassrun._cli.curves import draw
    from glassrun.summary import read_scalars

    console = Console()
    while True:
        found = (read_scalars if follow else _read_some)(logdir, tags, purge)
        if follow:
            console.clear()
        console.print(draw(found, console.width, console.options.ascii_only))
        if not follow:
            return
        time.sleep(2)
