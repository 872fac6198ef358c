import inspect
import re
import warnings

import pytest
import torch
from recording import loop_faults
from recording.healthy_loops import HEALTHY
from recording.loop_faults import FAULTS

from glassrun._recording.loop_checks import NAMES, LoopChecks
from glassrun._recording.watcher import Watcher
from glassrun._util.patching import Patches

both_ways = pytest.mark.parametrize("thorough", [True, False], ids=["check", "record"])


def findings_of(loop, thorough):
    torch.manual_seed(0)
    with Patches() as patches, warnings.catch_warnings(action="ignore"):
        watcher = Watcher()
        watcher.install(patches)
        watcher.listeners.append(checks := LoopChecks(watcher, patches, thorough))
        loop()
        checks.script_ended()
        findings = checks.findings
        for failure in watcher.failures:
            raise failure
        return findings


def marked_lines(code):
    lines, first = inspect.getsourcelines(code)
    return {max(first, 1) + n for n, line in enumerate(lines) if line.endswith("# here\n")}


@both_ways
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_at_its_line_and_its_twin_is_not(name, thorough):
    loop, expected, is_free = FAULTS[name]
    assert findings_of(lambda: loop(False), thorough) == []
    findings = findings_of(lambda: loop(True), thorough)
    if thorough or is_free or findings:
        assert [one.name for one in findings] == [expected]
        named = set(map(int, re.findall(r"loop_faults\.py:(\d+)", findings[0].message)))
        assert named & (marked_lines(loop) or marked_lines(loop_faults)), findings[0].message


@both_ways
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_raises_no_alarm(name, thorough):
    assert findings_of(HEALTHY[name], thorough) == []


def test_a_finding_about_modes_says_what_each_kind_of_layer_does():
    (finding,) = findings_of(lambda: FAULTS["no_eval_before_the_evaluation"].loop(True), False)
    expected = "the BatchNorm1d '1' learns from the held-out data and the Dropout '3' drops units"
    assert expected in finding.message


def test_each_check_has_a_fault():
    assert NAMES.keys() - {one.finding for one in FAULTS.values()} == {"unsynchronised-processes"}
