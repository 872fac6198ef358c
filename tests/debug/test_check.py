import copy
import functools
import logging
import random
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import tuning_programs  # noqa: F401  It adds to both tables.
from faulty_programs import (
    FAULTS,
    Net,
    cross_entropy,
    loader,
    mlp,
    points,
    program,
    two_layers,
)
from healthy_programs import HEALTHY
from torch import nn
from torch.nn import functional as F

import glassrun
from glassrun._checks.registry import all_checks
from glassrun._core import snapshot
from glassrun.debug import check


@pytest.fixture(autouse=True)
def _seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def names(report):
    return [finding.name for finding in report.findings]


def reader():
    return glassrun.InputReader(dict(zip("xy", points(), strict=True)), batch_size=32)


def test_a_model_a_criterion_and_batches_are_enough():
    assert names(check(mlp(), nn.CrossEntropyLoss(), loader(*points()))) == []
    report = check(mlp(nn.Softmax(1)), F.cross_entropy, loader(*points()))
    assert names(report) == ["loss-input"] and report.findings[0].level == "error"
    assert "the module '3'" in report.findings[0].message
    assert report.not_run["not-in-optimizer"] == "no optimizer was given"
    assert str(report).startswith("error [loss-input]: Softmax is applied twice")


def test_an_optimizer_and_evaluation_data_are_checked_too():
    model, data = mlp(), loader(*points())
    optimizer = torch.optim.Adam(model.parameters())
    model[2] = nn.Linear(32, 4)
    report = check(model, cross_entropy, data, optimizer=optimizer, eval_data=data)
    assert sorted(names(report)) == ["not-in-optimizer", "split-overlap"]
    assert "was a layer replaced?" in str(report).replace("\n ", "")


def test_everything_is_left_as_it_was(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(), mlp())
    model.lock, history = threading.Lock(), []  # A lock cannot be copied.
    optimizer = torch.optim.Adam(model.parameters())
    x, y = points()
    generator, data = (
        torch.Generator().manual_seed(1),
        list(zip(x.split(32), y.split(32), strict=True)),
    )

    def loss(model, batch):
        history.append(1)
        return cross_entropy(model, (batch[0].add_(torch.randn(12, generator=generator)), batch[1]))

    loss(model, data[0]).backward()
    optimizer.step()
    model.eval()

    def everything():
        gradients = [weight.grad for weight in model.parameters()]
        generators = [torch.get_rng_state(), generator.get_state(), np.random.get_state()[1]]
        states = [model.state_dict(), optimizer.state_dict()["state"], gradients, generators, x]
        modes = [module.training for module in model.modules()]
        return copy.deepcopy([states, [modes, history, random.getstate(), sorted(vars(model))]])

    before = everything()
    report = check(model, loss, data, optimizer=optimizer)
    after = everything()
    assert names(report) == [] and "high-rate" in report.passed
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1] and list(tmp_path.iterdir()) == []


def test_frozen_weights_too_large_to_copy_are_put_back_if_the_loss_writes_to_them(monkeypatch):
    monkeypatch.setattr(snapshot, "_CONSTANT_BYTES", 0)
    model = two_layers(lambda n, x: n.head(n.body(x).relu()))
    before = model.body.requires_grad_(False).weight.clone()

    def loss(model, batch):
        model.body.weight.data.mul_(0.999)
        return cross_entropy(model, batch)

    assert {"high-rate", "unrepeatable-step"} <= {*check(program(model, loss)).passed}
    assert torch.equal(model.body.weight, before)


def test_frozen_weights_too_large_to_copy_are_never_copied(monkeypatch):
    monkeypatch.setattr(snapshot, "_CONSTANT_BYTES", 0)
    model = two_layers(lambda n, x: n.head(n.body(x).relu()))
    frozen = model.body.requires_grad_(False).weight
    version = frozen._version  # Putting a copy back would count as a write.
    assert "unrepeatable-step" in check(program(model, cross_entropy)).passed
    assert frozen._version == version


class Counting:
    """A loss, a stream and a hook, each with state."""

    def __init__(self):
        self.calls = 0
        self.batches = list(loader(*points(), shuffle=False))

    def loss(self, model, batch):
        self.calls += 1
        return cross_entropy(model, batch) * (1 + self.calls / 100)

    def __iter__(self):
        while True:
            self.calls += 1
            yield self.batches[self.calls % len(self.batches)]

    def __call__(self, step):
        self.calls += 1
        step.model[0].bias.data += self.calls / 1000

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]


@pytest.mark.parametrize("instance", [True, False])
def test_a_checked_run_ends_with_the_same_bits(instance, caplog):
    def build():
        return nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(0.1), mlp())

    def train(checked):
        torch.manual_seed(0)
        trainer = glassrun.Trainer(
            build() if instance else build,
            Counting().loss,
            Counting(),
            run_dir=f"run_{checked}",
            steps=8,
            ema=0.9,
            scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5),
            hooks={"nudge": Counting()},
            check=checked,
        )
        return trainer.run().load(build, averaged=False).state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
    assert caplog.text.count("Checked the program") == 1


def test_a_fresh_run_reports_and_goes_on_and_a_resumed_one_is_not_checked(caplog):
    for steps in (3, 5):
        loss = glassrun.supervised(F.cross_entropy)
        run = program(mlp(nn.Softmax(1)), loss, reader(), steps=steps, check=True).run()
    assert run.steps[-1] == 5 and caplog.text.count("Softmax is applied twice") == 1


@pytest.mark.filterwarnings("ignore:The data, a")
def test_an_iterator_loses_no_batch_to_training(caplog):
    batches = list(loader(*points()))
    steps = program(data=iter(batches), check=True).iterate()
    assert torch.equal(next(steps).batch[0], batches[0][0])
    steps.close()
    assert "`data` is an iterator" in caplog.text

    trainer = program(data=iter(batches))
    assert names(check(trainer)) == [] and len(list(trainer.data)) == len(batches)
    assert "are gone" in check(mlp(), cross_entropy, iter(batches)).notes[0]


@pytest.mark.parametrize("steps", [3, 30])
def test_every_run_logs_once_the_weights_that_do_not_learn(steps, caplog):
    model = Net(
        lambda n, x: n.head(n.body(x)),
        body=mlp(outputs=4),
        head=nn.Linear(4, 4),
        spare=nn.Linear(1, 1),
    )

    def optimizer(model):
        return torch.optim.Adam([*model.body.parameters(), *model.spare.parameters()])

    program(
        model, glassrun.supervised(F.cross_entropy), reader(), optimizer=optimizer, steps=steps
    ).run()
    outside, idle = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "['head.weight', 'head.bias'] get a gradient but are not in any optimizer" in outside
    assert f"'spare.bias'] got no gradient in the first {min(steps, 20)} steps" in idle


def test_a_loss_that_raises_on_a_changed_batch_costs_only_those_checks():
    x, y = points(32)

    def fussy(model, batch):
        assert torch.equal(batch[0], x), "not my batch"
        return cross_entropy(model, batch)

    report = check(mlp(activation=nn.Identity), fussy, [(x, y)])
    assert "not my batch" in report.not_run["row-leak"] and names(report) == ["linear-network"]


def test_batches_without_tensors_still_get_the_checks_of_the_weights():
    def loss(model, words):
        return model(torch.tensor([[float(len(word))] * 12 for word in words])).square().mean()

    model = Net(lambda n, x: n.used(x), used=mlp(), spare=nn.Linear(1, 1))
    report = check(model, loss, [["a", "few"], ["short", "words"]])
    assert names(report) == ["unused-weights"] and "row-leak" in report.not_run


def test_a_program_that_cannot_take_a_step_is_one_finding():
    assert "yields no batches" in check(mlp(), cross_entropy, []).findings[0].message
    (finding,) = check(mlp(inputs=5), cross_entropy, loader(*points())).findings
    assert finding.name == "failing-step" and "cannot be multiplied" in finding.message
    foreign = torch.optim.Adam(mlp().parameters())
    report = check(mlp(), cross_entropy, loader(*points()), optimizer=foreign)
    assert "holds none of the model's parameters" in report.findings[0].message


def test_a_lazy_layer_that_is_never_called_costs_only_some_checks():
    model = Net(lambda n, x: n.used(x), used=mlp(), spare=nn.LazyLinear(1))
    report = check(model, cross_entropy, loader(*points()))
    assert names(report) == [] and "loss-input" in report.passed
    assert "uninitialized parameter" in report.not_run["unused-weights"]


def test_wrong_arguments_are_refused():
    with pytest.raises(glassrun.GlassrunError, match=r"check\(model, loss, data\)"):
        check(mlp())
    with pytest.raises(glassrun.GlassrunError, match="has its own loss"):
        check(program(), cross_entropy)
    with pytest.raises(glassrun.GlassrunError, match="Did you mean 'row-leak'"):
        check(program(), waive=["row_leak"])


def test_nothing_begins_after_the_time_is_up():
    report = check(program(mlp(nn.Softmax(1))), seconds=0)
    assert names(report) == [] and "time was up" in report.not_run["loss-input"]


@pytest.mark.parametrize("bad", [True, False])
def test_a_compiled_program_is_compared_with_the_eager_one(bad, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))

    def loss(model, batch):
        return cross_entropy(model, batch) * (2 if bad and torch.compiler.is_compiling() else 1)

    report = check(program(loss=loss, compile=True))
    assert names(report) == ["compiled-differs"] * bad and "compiled-differs" not in report.not_run
    if bad:
        assert "train without compile" in report.findings[0].message
        model, options = mlp(), {"steps": 2, "data": loader(*points(), shuffle=False)}
        mended = program(copy.deepcopy(model), loss, run_dir="mended", **options).run()
        twin = program(model, run_dir="twin", **options).run()
        torch.testing.assert_close(*(run.load(mlp).state_dict() for run in (mended, twin)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_model_that_is_checked_on_a_gpu_comes_back_to_the_host():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    assert names(check(program(model, device="cuda"))) == []
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_docs_list_every_check_and_count_the_corpus():
    page = (Path(__file__).parents[2] / "docs/check.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page.partition("## The checks")[2], re.M)) == set(
        all_checks()
    )
    assert f"{len(FAULTS)} faulty programs" in page and f"{len(HEALTHY)} further" in page


def test_a_loss_that_fails_only_in_the_trainers_precision_is_found():
    def loss(model, batch):
        logits = model(batch["x"])
        filled = torch.zeros(logits.shape)
        filled[torch.arange(len(logits))] = logits
        return F.cross_entropy(filled, batch["y"])

    trainer = functools.partial(glassrun.Trainer, mlp, loss, reader(), run_dir="run")
    assert names(check(trainer())) == []
    (finding,) = check(trainer(precision="bfloat16")).findings
    assert finding.name == "failing-step" and "fails in bfloat16" in finding.message


def test_a_program_that_needs_autocast_is_checked_and_drawn_in_it():
    def loss(model, batch):
        return F.cross_entropy(model(batch["x"].bfloat16()), batch["y"])

    options = {"run_dir": "run", "precision": "bfloat16", "steps": 40, "microbatches": 2}
    trainer = glassrun.Trainer(mlp, loss, reader(), **options)
    report = check(trainer)
    assert names(report) == [] and {"row-leak", "split-batch"} <= set(report.passed)
    model = trainer.run().load(mlp)  # A graph that cannot be drawn would warn.
    with pytest.raises(RuntimeError, match="each Evaluator have a `precision`"):
        glassrun.Evaluator(loss, reader()).run(model)
