import itertools

import pytest
import torch
import tuning_programs  # noqa: F401  It adds to both tables.
from faulty_programs import FAULTS, found_by
from healthy_programs import HEALTHY
from remedies import REMEDIES, evaluator_of

import glassrun
from glassrun._checks.batches import rows_in, training_batches
from glassrun._checks.registry import all_checks
from glassrun._core.batch import Batch
from glassrun._core.snapshot import Snapshot
from glassrun._torch.devices import CPU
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
    words = [*words, REMEDIES[name].advice]
    assert [word for word in words if word not in findings[0].message] == []


def trained(trainer, steps):
    """The loss and gradient norm of each step, and then the loss in evaluation."""
    program, figures = trainer._trial_program(), []
    with Snapshot() as original, program.opened(original):
        stream = (one for n in itertools.count() for one in training_batches(trainer.data, n, CPU))
        for batch in itertools.islice(stream, steps):
            result = program.step(Batch(batch, rows_in(batch), rows_in(batch)))
            figures += [result.loss, result.gradient_norm]
        held_out = evaluator_of(trainer).data if trainer.hooks else [batch]
        figures.append(glassrun.Evaluator(trainer.loss, held_out).run(program.model)["loss"])
    return torch.tensor(list(map(float, figures)))


@pytest.mark.parametrize("name", FAULTS)
def test_following_the_advice_gives_the_twins_result(name):
    (program, finding, _), remedy = FAULTS[name], REMEDIES[name]

    def built(bad):
        torch.manual_seed(0)
        return program(bad)

    remedy.apply(mended := built(True))
    assert not found_by(finding, mended)
    steps = min(12, mended.steps // 2) if remedy.is_exact else 60
    ours, twins = (trained(one, steps) for one in (mended, built(False)))
    if remedy.is_exact:
        torch.testing.assert_close(ours, twins, rtol=1e-4, atol=1e-6)
    else:  # The losses of the last epoch
        assert ours[-25:-1:2].mean() < 1.2 * twins[-25:-1:2].mean()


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
