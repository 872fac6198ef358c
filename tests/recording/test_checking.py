import json
import re
import warnings
from pathlib import Path

import pytest
import torch
from recording.healthy_loops import HEALTHY
from recording.loop_faults import FAULTS, examples, network, parts, train_epoch, update
from torch import nn
from torch.utils.data import DataLoader, Subset

from glassrun import GlassrunError
from glassrun._checks.registry import all_checks
from glassrun._recording import script, shortcut
from glassrun._recording.checking import CheckedScript
from glassrun._recording.driver import Driver
from glassrun._recording.loop_checks import NAMES
from glassrun._util.patching import Patches

SCRIPTS = Path(__file__).parent / "checked"


@pytest.fixture
def check(monkeypatch):
    """Checks a function as if it were a script, in this process."""
    for name in ("_QUICK_PASS", "_SOONEST", "_WITHOUT_EVALUATION", "_LATEST"):
        monkeypatch.setattr(shortcut, name, 1000)  # A busy machine must not cut these short.

    def run(function, waive=()):
        monkeypatch.setattr(script, "run_as_main", lambda words: function())
        torch.manual_seed(0)
        with Patches() as patches, warnings.catch_warnings(action="ignore"):
            running = script.Script(["train.py"], "shown")
            checked = CheckedScript(Driver(running, patches), patches)
            running.go_on()
            report = checked.check(waive)
        found = [one.name for one in report.findings + report.waived]
        assert sorted([*found, *report.passed, *report.not_run]) == sorted([*NAMES, *all_checks()])
        return report

    return run


def names(report):
    return [one.name for one in report.findings]


@pytest.mark.parametrize(
    "name",
    [
        "a_gan_with_several_critic_steps_and_a_penalty",
        "adam_and_then_lbfgs",
        "a_mean_teacher",
        "q_learning",
        "staged_fine_tuning",
    ],
)
def test_the_experiments_run_on_an_unusual_loop_after_its_end_and_raise_no_alarm(check, name):
    report = check(HEALTHY[name])
    assert report.findings == [] and "not-finite" in report.passed


@pytest.mark.parametrize("name", ["no_step", "cleared_before_the_step", "seeded_in_each_step"])
def test_a_fault_of_the_loop_is_not_found_again_by_the_experiments(check, name):
    assert names(check(lambda: FAULTS[name].loop(True))) == [FAULTS[name].finding]


def test_a_finding_about_the_loop_is_waived_by_name(check):
    report = check(lambda: FAULTS["never_cleared"].loop(True), ["missing-zero-grad"])
    assert report.findings == [] and report.waived[0].name == "missing-zero-grad"
    with pytest.raises(GlassrunError, match="Unknown check"):
        check(HEALTHY["q_learning"], ["nothing"])


def test_the_experiments_take_the_batches_of_a_loop_with_no_loader(check):
    def train():
        model, (x, y) = nn.Sequential(network(), nn.Softmax(1)), examples().tensors
        optimizer = torch.optim.Adam(model.parameters())
        for rows in torch.randperm(48).split(8):
            update(model, optimizer, x[rows], y[rows])

    assert names(check(train)) == ["loss-input"]


def test_a_finding_about_the_data_names_the_line_of_its_loader(check):
    def train():
        (model, optimizer, _), whole = parts(), examples(96)
        loader = DataLoader(Subset(whole, whole.tensors[1].argsort().tolist()), 8)
        train_epoch(model, optimizer, loader)

    (finding,) = check(train).findings
    assert finding.name == "sorted-data"
    assert finding.message.endswith(f"test_checking.py:{train.__code__.co_firstlineno + 2}.")


def test_the_trial_goes_by_the_rates_that_a_schedule_gave_and_not_by_its_base(check):
    def train():
        model, _, loader = parts()
        optimizer = torch.optim.Adam(model.parameters(), 100.0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e-10 * (step + 1))
        for x, y in loader:
            update(model, optimizer, x, y)
            scheduler.step()

    report = check(train)
    assert report.findings == [] and "high-rate" in report.passed
    assert report.not_run["low-rate"] == "the rate warms up"


def test_a_step_that_comes_out_otherwise_alone_is_not_experimented_on(check):
    report = check(HEALTHY["an_actor_and_a_critic"])
    assert report.findings == [] and "first loss was" in report.not_run["not-finite"]


def test_a_network_beside_another_is_not_taken_for_its_first_layers(check):
    def train():
        (actor, _, loader), critic = parts(), network()
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
        for x, y in loader:
            update(lambda x: 1e-6 * actor(x) + critic(x), optimizer, x, y)

    assert "vanishing-gradients" not in names(check(train))


def test_a_crash_is_a_finding_unless_the_shortened_data_may_be_its_cause(check, monkeypatch):
    def train():
        model, optimizer, _ = parts()
        losses = [update(model, optimizer, x, y) for x, y in DataLoader(examples(160), 8)]
        losses[20]

    (finding,) = check(train).findings
    assert finding.name == "failing-step" and "test_checking.py" in finding.message
    monkeypatch.setattr(shortcut, "_QUICK_PASS", 0)
    report = check(train)
    assert report.findings == [] and "IndexError" in report.notes[1]


def test_a_script_that_spawns_its_training_is_told_to_use_torchrun(check):
    with pytest.raises(GlassrunError, match="torchrun"):
        check(lambda: torch.multiprocessing.spawn(print))


def assert_named_at_their_lines(report, name, expected):
    lines = (SCRIPTS / name).read_text().splitlines()
    assert {one["name"] for one in report["findings"]} == set(expected)
    for one in report["findings"]:
        named = [lines[int(n) - 1] for n in re.findall(rf"{name}:(\d+)", one["message"])]
        assert any(one["name"] in line.partition("#")[2] for line in named), one["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain.py", ["left-in-eval-mode", "not-in-optimizer"]),
        ("with_lightning.py", ["scheduler-period", "loss-input"]),
        ("with_transformers.py", ["label-shift"]),
        ("with_accelerate.py", ["evaluation-in-train-mode"]),
    ],
)
def test_a_long_script_is_checked_past_its_first_epoch(name, expected, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = json.loads(cli("check", "--json", SCRIPTS / name, "faulty", status=1).stdout)
    assert_named_at_their_lines(report, name, expected)
    assert "cut short" in report["notes"][0] and "not-finite" in report["passed"]
    assert {"same-order", "thawed-batch-norm"} <= {*report["passed"]}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("variant", [pytest.param("healthy", marks=pytest.mark.long), "faulty"])
def test_processes_are_compared_under_torchrun(variant, spawn):
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = "-m", "glassrun", "check", "--json", SCRIPTS / "several.py", variant
    out, _ = (process := spawn(*launch, "--nproc-per-node=2", *command)).communicate(timeout=300)
    faults = ["same-order", "duplicated-data", "training-on-held-out", "unsynchronised-processes"]
    assert_named_at_their_lines(
        report := json.loads(out), "several.py", faults if variant == "faulty" else []
    )
    assert process.returncode == (variant == "faulty") and "not-finite" in report["passed"]


def test_the_manual_lists_each_check_of_the_loop():
    page = (Path(__file__).parents[2] / "docs/check.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"| `{name}` |" not in page] == []
    assert f"{len(FAULTS)} faults with clean twins, and {len(HEALTHY)} healthy" in page
