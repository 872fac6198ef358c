import pytest
import torch
from faulty_programs import FAULTS
from healthy_programs import HEALTHY

from glassrun._checks.registry import all_checks
from glassrun.debug import check


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_clean(report):
    assert report.findings == [] and len(report.passed) > 15
    assert [why for why in report.not_run.values() if "raised" in why] == []


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_one_finding_that_names_its_cause(name):
    program, expected, words = FAULTS[name]
    findings = check(program(True)).findings
    assert [finding.name for finding in findings] == [expected]
    assert [word for word in words if word not in findings[0].message] == []


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_its_healthy_twin_has_no_finding(name):
    assert_clean(check(FAULTS[name][0](False)))


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.slow
def test_an_unusual_but_sound_program_has_no_finding(name):
    assert_clean(check(HEALTHY[name]()))


def test_every_check_has_a_program_that_it_finds():
    # The compiler's has a test of its own.
    assert {finding for _, finding, _ in FAULTS.values()} == all_checks().keys() - {
        "compiled-differs"
    }
