"""`check` for a script with a loop of its own.

The script runs first, on data that is cut short, while its loop is watched. Only then come the
experiments on its first step, so that nothing which they do can be mistaken for the script's.
"""

import re
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from glassrun._checks.checking import check_program
from glassrun._checks.registry import all_checks, described
from glassrun._checks.report import Finding, Report
from glassrun._recording.driver import Driver
from glassrun._recording.loop_checks import NAMES, LoopChecks
from glassrun._recording.rehearsal.first_steps import FirstProgram, FirstSteps, keep_alone
from glassrun._recording.shortcut import Shortcut
from glassrun._recording.source import Site, is_installed
from glassrun._torch.private import loops
from glassrun._torch.shards import local_part
from glassrun._util.errors import GlassrunError, unknown_name
from glassrun._util.patching import Patches

_OF_UPDATES = ("high-rate", "low-rate", "weight-decay", "target-scale", "cannot-fit")
_OF_WEIGHTS = ("not-in-optimizer", "unregistered-weights", "cut-off-weights", "unused-weights")
_OF_DATA = ("sorted-data", "constant-labels", "identical-rows", "misaligned-labels")
_OF_SPLITS = ("split-overlap", "split-mismatch")
_OF_TRAINERS = ("schedule", "unrepeatable-step", "split-batch", "compiled-differs")
# The experiments that a finding about the loop would mislead, or that would only repeat it
_MISLED = {
    **dict.fromkeys(
        ("missing-backward", "missing-step", "discarded-gradients", "stale-optimizer"),
        (*_OF_UPDATES, *_OF_WEIGHTS, "zero-gradients", "identical-units"),
    ),
    **dict.fromkeys(("scaled-gradients", "mixed-precision", "accumulation-scale"), _OF_UPDATES),
    **dict.fromkeys(("training-on-held-out", "evaluation-on-training-data"), _OF_SPLITS),
    **dict.fromkeys(
        ("reseeding", "same-batch", "same-augmentation", "duplicated-data"),
        ("repeated-randomness", "identical-rows"),
    ),
    "augmented-evaluation": ("split-mismatch",),
    "left-in-eval-mode": ("training-mode",),
}


class CheckedScript:
    """Make it before the script trains. The script pauses once enough has been seen."""

    def __init__(self, driver: Driver, patches: Patches) -> None:
        self._driver, self._patches = driver, patches.enter_context(Patches())
        self._checks = LoopChecks(driver.watcher, self._patches, thorough=True)
        self._shortcut = Shortcut(self._patches, self._stop)
        self._loaders: dict[int, Site] = {}  # By dataset, since frameworks remake the loaders
        driver.updates_in = lambda step: sys.maxsize
        driver.listen(self._checks)
        self._first = FirstSteps(driver)
        driver.listen(self._shortcut)
        self._checks.loop.after(DataLoader, "__init__", self._built_loader)
        self._patches.wrap(torch, "compile", _without_compiling)
        for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
            self._patches.replace(sys.modules[name], "start_processes", _spawn)

    def _built_loader(self, loader: DataLoader[Any], *_: Any) -> None:
        self._loaders.setdefault(id(loader.dataset), Site.here())

    def _stop(self) -> None:
        if self._driver.script.is_running and not self._driver.watcher.is_paused:
            _await_the_others()
            self._driver.pause()

    def check(self, waive: Collection[str]) -> Report:
        for name in set(waive) - {*NAMES, *all_checks()}:
            raise unknown_name("check", name, [*NAMES, *all_checks()])
        script, loop = self._driver.script, self._checks.loop
        self._driver.watcher.pause()
        if script.error and not loop.updates:
            raise script.ending("before its first update")
        if not (loop.updates or loop.backwards):
            raise script.ending("without training", "Give any arguments that it needs after it.")
        report = self._check_loop(waive)
        self._patches.close()
        if dist.is_available() and dist.is_initialized() and dist.get_rank():
            return report
        misled = {
            name: f"mend {finding.name} first"
            for finding in report.findings
            for name in _MISLED.get(finding.name, ())
        }
        with torch.inference_mode(False), torch.enable_grad(), Patches() as patches:
            keep_alone(patches)
            tried = self._experiment(set(waive) - NAMES.keys(), misled)
        for name, ours in vars(report).items():
            (ours.update if name == "not_run" else ours.extend)(vars(tried)[name])
        if any(one.name == "failing-step" for one in report.findings + report.waived):
            report.passed = [name for name in report.passed if name != "failing-step"]
            report.not_run.pop("failing-step", None)
        report.findings.sort(key=lambda finding: finding.level)
        return report

    def _check_loop(self, waive: Collection[str]) -> Report:
        script, checks = self._driver.script, self._checks
        checks.loop.was_cut |= self._shortcut.was_cut
        if script.has_ended and not script.error:
            checks.script_ended()
        findings, notes = checks.findings, [self._extent()]
        if script.error:
            failure = f"It failed at {_site_of(script.error)}: {described(script.error)}"
            # Data that is cut short, or a write that is held back, may be the cause.
            if checks.loop.was_cut or _may_be_held_back(script.error):
                notes.append(f"The rest of the script was not seen. {failure}")
            else:
                findings.insert(0, Finding("failing-step", "error", failure))
        not_run = checks.not_run({one.name for one in findings})
        return Report(
            findings=[one for one in findings if one.name not in waive],
            waived=[one for one in findings if one.name in waive],
            notes=notes,
            passed=[k for k in NAMES if k not in not_run and all(k != f.name for f in findings)],
            not_run=not_run,
        )

    def _extent(self) -> str:
        script, loop, steps = self._driver.script, self._checks.loop, self._driver.watcher.number
        epochs = f" in {count} epochs" if (count := self._shortcut.epochs_begun) > 1 else ""
        cut = ", with its data cut short" if loop.was_cut else ""
        how = "ended" if script.has_ended else "was stopped"
        return f"{script.name} {how} after {steps} step{'s' * (steps != 1)}{epochs}{cut}."

    def _experiment(self, waive: Collection[str], misled: dict[str, str]) -> Report:
        def without(reason: str) -> Report:
            return Report(not_run=dict.fromkeys(all_checks(), reason))

        if not self._first.tapes:
            return without("no optimizer of PyTorch's made an update")
        if not self._first.batches:
            return without("no variable was found to hold a batch on its way into a backward pass")
        try:
            program = FirstProgram(self._first)
            if any(
                loops.is_flattened(w) or local_part(w) is not w for w in program.model.parameters()
            ):
                return without("the weights are sharded")
            program.verify()
        except Exception as error:
            return without(f"the script's step cannot be taken alone: {described(error)}")
        skipped = dict.fromkeys(_OF_TRAINERS, "it is for a glassrun.Trainer")
        if not program.is_whole:
            reason = "the loop trains more than the step that was tried"
            skipped |= dict.fromkeys((*_OF_WEIGHTS, "low-rate", "cannot-fit"), reason)
        if program.warms_up:
            skipped["low-rate"] = "the rate warms up"
        report = check_program(
            program, waive=waive, is_bare=True, processes=1, skipped=skipped | misled
        )
        for one in report.findings + report.waived:
            if one.name == "failing-step":  # The script's own step worked.
                return without(f"the script's step cannot be taken alone. {one.message}")
        report.findings = [self._with_line(one, program) for one in report.findings]
        report.waived = [self._with_line(one, program) for one in report.waived]
        return report

    def _with_line(self, finding: Finding, program: FirstProgram) -> Finding:
        """An experiment names the line of an operation, and some findings are about none."""
        if re.search(r"\.py:\d", finding.message):
            return finding
        what, site = "backward pass is", self._first.site
        loader = program.setup.held_out if finding.name in _OF_SPLITS else program.setup.data
        made = self._loaders.get(id(getattr(loader, "dataset", None)))
        if finding.name in (*_OF_DATA, *_OF_SPLITS) and made:
            what, site = "loader is made", made
        elif finding.name.endswith(("-rate", "-decay", "-optimizer", "-twice")):
            what, site = (
                "optimizer is made",
                self._checks.loop.optimizers.get(program.optimizers[0], site),
            )
        return replace(finding, message=f"{finding.message} The {what} at {site}.")


def _without_compiling(original: Any, *arguments: Any, **options: Any) -> Any:
    """Compiling would take longer than the check, and hide the calls of modules."""
    torch.compiler.set_stance("force_eager")
    return original(*arguments, **options)


def _spawn(*_: Any, **__: Any) -> None:
    raise GlassrunError(
        "The script trains in processes that it starts itself, where it cannot be checked. Check "
        "it in one process, or launch it with: torchrun --nproc-per-node 2 -m glassrun check ..."
    )


def _await_the_others() -> None:
    """One that left at once could cut off the last exchange of another."""
    if dist.is_available() and dist.is_initialized():
        keys = [f"glassrun/check/{rank}" for rank in range(dist.get_world_size())]
        with suppress(dist.DistError):
            loops.shared_store().set(keys[dist.get_rank()], "")
            loops.shared_store().wait(keys, timedelta(seconds=30))


def _may_be_held_back(error: BaseException | None) -> bool:
    while error and not isinstance(error, OSError | GlassrunError):
        error = error.__context__
    return error is not None


def _site_of(error: BaseException) -> Site:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return Site(tuple((f.filename, f.lineno or 0) for f in frames if not is_installed(f.filename)))
