"""The list of checks. A check is a function of the lab that returns a message if it finds a fault.

@unit("constant-labels", unless=["sorted-data"])
def constant_labels(lab): ...
"""

import importlib
import pkgutil
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from glassrun._util.errors import GlassrunError
from glassrun.debug._check.report import Finding, Level, Report

if TYPE_CHECKING:
    from glassrun.debug._check.lab import Lab

Check = Callable[["Lab"], str | None]
# Nothing that the model computes can be trusted after one of these.
BROKEN = ("failing-step", "not-finite")


class NotRun(Exception):
    """The check does not apply, or cannot be made. The message says why."""


class Unit(NamedTuple):
    run: Check
    level: Level
    unless: Sequence[str]


_units: dict[str, Unit] = {}


def unit(
    name: str, *, level: Level = "error", unless: Sequence[str] = ()
) -> Callable[[Check], Check]:
    """`unless` names the checks whose finding would explain this one's, and so replaces it."""

    def register(run: Check) -> Check:
        _units[name] = Unit(run, level, [*unless, *(() if name in BROKEN else BROKEN)])
        return run

    return register


def all_units() -> dict[str, Unit]:
    package = importlib.import_module("glassrun.debug._check.checks")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _units


def run_units(lab: "Lab", waive: Collection[str]) -> Report:
    report, units = Report(notes=lab.notes), all_units()
    causes: dict[str, str | None] = {}

    def cause_of(name: str) -> str | None:
        """Run the check once, and name the finding that it made or gave way to."""
        if name not in causes:
            causes[name] = next(filter(None, map(cause_of, units[name].unless)), None)
            if causes[name]:
                report.not_run[name] = f"mend {causes[name]} first"
            elif message := attempt(name):
                finding = Finding(name, units[name].level, message)
                (report.waived if name in waive else report.findings).append(finding)
                causes[name] = None if name in waive else name
        return causes[name]

    def attempt(name: str) -> str | None:
        try:
            if not (message := units[name].run(lab)):
                report.passed.append(name)
            return message
        except NotRun as reason:
            report.not_run[name] = str(reason)
        except Exception as error:  # The user's code may raise anything on a changed batch.
            report.not_run[name] = f"the experiment raised {described(error)}"
        return None

    for name in units:
        cause_of(name)
    report.findings.sort(key=lambda finding: finding.level)
    return report


def described(error: BaseException) -> str:
    if isinstance(error, GlassrunError):
        return str(error)
    return " ".join(traceback.format_exception_only(error)[0].split())[:400]


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
