import pytest
import torch
import tuning_programs  # noqa: F401  It adds to both tables.
from faulty_programs import FAULTS
from healthy_programs import HEALTHY

import glassrun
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
    tested_apart = {"compiled-differs", "accumulated-loss"}
    assert {finding for _, finding, _ in FAULTS.values()} == all_checks().keys() - tested_apart


def test_one_wild_row_is_not_taken_for_misaligned_labels():
    x, y = torch.randn(400, 4), torch.arange(400) // 2 % 2
    x[:, 0] += 6 * y
    spoiled = x[:300].clone()
    spoiled[100, 1] = 1e4
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(spoiled, y[:300]), 20)
    loss = glassrun.supervised(torch.nn.functional.cross_entropy)
    report = check(torch.nn.Linear(4, 2), loss, data, eval_data=[(x[300:], y[300:])])
    assert "split-mismatch" in report.passed
