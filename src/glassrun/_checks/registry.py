"""The list of checks, and the order in which they run.

A check is a function of the lab that returns a message if it finds a fault:

    @finds("constant-labels", unless=["sorted-data"])
    def constant_labels(lab): ...
"""

import importlib
import pkgutil
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from glassrun._checks.lab import Lab
from glassrun._checks.report import Finding, Level, NotRun, Report
from glassrun._util.errors import GlassrunError

Function = Callable[[Lab], str | None]
# Nothing that the model computes can be trusted after one of these.
_BROKEN = ("failing-step", "empty-answers", "not-finite")


class Check(NamedTuple):
    run: Function
    level: Level
    unless: Sequence[str]


_checks: dict[str, Check] = {}


def finds(
    name: str, *, level: Level = "error", unless: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """`unless` names the checks whose finding would explain this one's, and so replaces it."""

    def register(run: Function) -> Function:
        _checks[name] = Check(run, level, [*unless, *(() if name in _BROKEN else _BROKEN)])
        return run

    return register


def all_checks() -> dict[str, Check]:
    package = importlib.import_module("glassrun._checks.checks")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _checks


def run_checks(lab: Lab, waive: Collection[str], skipped: Mapping[str, str]) -> Report:
    report, checks = Report(notes=lab.notes), all_checks()
    causes: dict[str, str | None] = {}

    def cause_of(name: str) -> str | None:
        """Run the check once, and name the finding that it made or gave way to."""
        if name not in causes:
            causes[name] = next(filter(None, map(cause_of, checks[name].unless)), None)
            if causes[name]:
                report.not_run[name] = f"mend {causes[name]} first"
            elif name in skipped:
                report.not_run[name] = skipped[name]
            elif message := attempt(name):
                finding = Finding(name, checks[name].level, message)
                (report.waived if name in waive else report.findings).append(finding)
                causes[name] = None if name in waive else name
        return causes[name]

    def attempt(name: str) -> str | None:
        try:
            if not (message := checks[name].run(lab)):
                report.passed.append(name)
            return message
        except NotRun as reason:
            report.not_run[name] = str(reason)
        except Exception as error:  # The user's code may raise anything on a changed batch.
            report.not_run[name] = f"the experiment raised {described(error)}"
        return None

    for name in checks:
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
