"""`glassrun compare`"""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import glassrun
from glassrun._cli.app import DataDir, Device, Imports, app
from glassrun._cli.subjects import AllowPrograms, AsJson, run_and_script, show, subjects_of
from glassrun._runs.sweep_files import TRIAL
from glassrun._util.errors import GlassrunError, log, unknown_name
from glassrun._util.files import read_json
from glassrun._util.terminal import printable

if TYPE_CHECKING:
    from glassrun.summary._compare import ComparedRun

# What the trainer logs about itself, or for each class, would bury the results.
_DETAIL = re.compile(
    r"train/(learning_rate.*|gradient_norm|examples_per_second|data_wait_share|loss_scale"
    r"|device_memory_gib|(probes|mixture_share|mixture_epoch)/.*)"
    r"|.+/(precision|recall)/.+"
)
_MOST_SETTINGS = 30


@app.command()
def compare(
    logdirs: Annotated[
        list[Path],
        typer.Argument(
            help="Runs, or folders of runs. Of two runs, each may have its script after it, in "
            "the same quotes."
        ),
    ],
    tag: Annotated[
        list[str] | None, typer.Option(help="Only this metric. * matches any text. Repeatable.")
    ] = None,
    minimize: Annotated[
        list[str] | None, typer.Option(help="A metric whose best value is its lowest.")
    ] = None,
    maximize: Annotated[
        list[str] | None, typer.Option(help="A metric whose best value is its highest.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the table. Run no model.")] = False,
    as_json: AsJson = False,
    allow_programs: AllowPrograms = False,
    data_dir: DataDir = None,
    device: Device = None,
    imports: Imports = None,
) -> None:
    """Print a table of runs. Score two on the same examples, and say if it could be chance."""
    sides = [*map(str, logdirs)]
    folders, scripts = zip(*map(run_and_script, sides), strict=True)
    is_pair = len(sides) == 2 and all(
        words or (one / "run.json").is_file() for one, words in zip(folders, scripts, strict=True)
    )
    must_score = as_json or (is_pair and any(scripts))
    if must_score and (quick or not is_pair):
        raise GlassrunError(
            "--json and scripts are for scoring two runs. Give two, and no --quick."
        )
    if not as_json and (all(folders) or not is_pair):
        _print_table([*folders] if is_pair else logdirs, tag, minimize, maximize)
    if not (must_score or (is_pair and not (quick or tag))):
        return
    how: Any = {"as_json": as_json, "allow_programs": allow_programs}
    try:
        with subjects_of(sides, imports, data_dir, device, **how) as runs:
            found = glassrun.debug.compare(*runs)
    except GlassrunError as error:
        if must_score:
            raise
        log.info(f"The two are not scored on the same examples. {error}")
        return
    if not as_json:
        print(f"\nA is {printable(sides[0])}, and B is {printable(sides[1])}.")
    show(found, as_json)


def _print_table(
    logdirs: list[Path],
    tag: list[str] | None,
    minimize: list[str] | None,
    maximize: list[str] | None,
) -> None:
    from rich.console import Console

    from glassrun.summary import compare_runs

    runs = compare_runs(logdirs, tag or None, minimize=minimize or (), maximize=maximize or ())
    if tag and not any(run.metrics for run in runs.values()):
        present = {name for run in compare_runs(logdirs).values() for name in run.metrics}
        raise unknown_name("metric", tag[0], present)
    grid = _grid(runs, every_metric=bool(tag))
    # A line for each run reads best, but many metrics fit a screen only as a line for each.
    console = Console()
    _print(grid if _width(grid) <= console.width else min(grid, _transposed(grid), key=_width))
    unknown = {k for run in runs.values() for k, one in run.metrics.items() if one.best is None}
    if shown := sorted(name for name in unknown if f"{name} best" in grid[0]):
        log.info(f"For the best of {printable(shown[0])}, name it in --minimize or --maximize.")
    is_sweep = "outcome" in grid[0][:2]  # Its trials differ in their hparams and nothing else.
    if not (tag or is_sweep) and (settings := _other_settings(runs))[1:]:
        print()
        _print(settings[: _MOST_SETTINGS + 1])
        if (more := len(settings) - 1 - _MOST_SETTINGS) > 0:
            print(f"and {more} more, which are in each run.json")


def _other_settings(runs: "dict[str, ComparedRun]") -> list[list[str]]:
    """What else defines the runs that a Trainer wrote: the model, the schedule, the code."""
    from glassrun._runs.differences import differences
    from glassrun._runs.history import History
    from glassrun.debug._shown import first_few

    configs = {}
    for path in runs:
        with suppress(OSError, GlassrunError):  # Any folder of summaries can be compared.
            configs[path] = read_json(Path(path, "run.json"))
            for fork in History.read(Path(path)).forks:
                skips = {"examples": fork.skip_examples, "steps": fork.skip_steps}
                own = {k: first_few(numbers, 8) for k, numbers in skips.items() if numbers}
                configs[path][f"skipped after step {fork.after}"] = own
    shown = {name for run in runs.values() for name in run.hparams}
    differing = differences(*configs.values()).items()
    return [
        ["setting", *configs],
        *(
            [name, *(_cell(value, 15) for value in values)]
            for name, values in differing
            if name.removeprefix("hparams.").removeprefix("trainer.") not in shown
        ),
    ]


def _print(grid: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    header, *rows = grid
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=1_000_000).print(table)  # Never cut a number short.


def _grid(runs: "dict[str, ComparedRun]", every_metric: bool) -> list[list[str]]:
    hparams = sorted({name for run in runs.values() for name in run.hparams})
    metrics = sorted({name for run in runs.values() for name in run.metrics})
    metrics = [name for name in metrics if every_metric or not _DETAIL.fullmatch(name)]
    columns = [(name, which) for name in metrics for which in ("best", "last")]
    trials = [path for path in runs if Path(path, TRIAL).is_file()]
    outcomes = {path: read_json(Path(path, TRIAL))["outcome"] for path in trials}
    return [
        ["run", *(["outcome"] if trials else []), *hparams, *(" ".join(one) for one in columns)],
        *(
            [
                path,
                *([outcomes.get(path, "-")] if trials else []),
                *(_cell(run.hparams.get(name), 15) for name in hparams),
                *(_cell(getattr(run.metrics.get(name), which, None), 5) for name, which in columns),
            ]
            for path, run in runs.items()
        ),
    ]


def _cell(value: Any, digits: int) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _transposed(grid: list[list[str]]) -> list[list[str]]:
    return [list(column) for column in zip(*grid, strict=True)]


def _width(grid: list[list[str]]) -> int:
    return sum(max(map(len, column)) + 2 for column in _transposed(grid))
