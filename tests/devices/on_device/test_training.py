import gc

import pytest
import torch
import toys
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import InputReader, every
from glassrun.summary import read_scalars


@pytest.mark.parametrize(
    ("options", "waits_per_step"),
    [
        ({}, 1),
        ({"clip_norm": 1.0, "microbatches": 2, "ema": 0.9, "log_every": 1}, 1),
        ({"precision": "bfloat16", "recompute": True}, 1),
        ({"precision": "float16"}, 1),
        ({"nonfinite": "ignore", "clip_norm": 1.0, "log_every": 1}, 0),
        ({"update": lambda update: (update.backward(), update.apply())}, 2),
    ],
    ids=["default", "everything", "bfloat16", "float16", "unchecked", "own rule"],
)
def test_a_step_waits_only_to_be_checked(tmp_path, device, waits_in, options, waits_per_step):
    trainer = toys.trainer(tmp_path, toys.noisy_net, device=device, steps=20, **options)
    assert len(waits := waits_in(trainer, 10)) == 10 * waits_per_step, waits


def test_the_device_learns_what_the_cpu_does(tmp_path, device):
    for one in ("cpu", device):
        toys.trainer(tmp_path / one, device=one, optimizer=toys.sgd, clip_norm=0.5).run()
    torch.testing.assert_close(toys.weights(tmp_path / "cpu"), toys.weights(tmp_path / device))


def two_players(update):
    update.backward(optimizer="first")
    update.apply("first")
    update.backward(lambda model, batch: model(batch["x"]).square().mean(), "last")
    update.apply("last")


def an_optimizer_each(model):
    return {
        "first": torch.optim.AdamW(model[:2].parameters()),
        "last": torch.optim.SGD(model[2:].parameters(), 0.01, 0.9),
    }


class Meddler:
    """Keeps a tensor on the device, and leaves another in the model as a plain attribute."""

    total = 0

    def __call__(self, step):
        self.total = torch.as_tensor(self.total).to(step.batch["x"].device) + step.batch["x"].mean()
        step.model.shift = self.total / 10
        step.model[2].p = 0.1 + step.number / 100

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total = saved["total"]


def shifted_loss(model, batch):
    return toys.loss(model, {**batch, "x": batch["x"] + getattr(model, "shift", 0)})


def noise(batch, context):
    return {**batch, "x": batch["x"] + torch.randn_like(batch["x"])}


class Stream:
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield toys.points(16, seed=self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


PROGRAMS = {
    "plain": dict,
    "float16": lambda: {"precision": "float16"},
    "ema": lambda: {"ema": 0.9, "hooks": {"eval": every(4, toys.evaluator())}},
    "own rule": lambda: {"update": two_players, "optimizer": an_optimizer_each},
    "attributes": lambda: {"loss": shifted_loss, "hooks": {"meddle": Meddler()}},
    "transform": lambda: {"data": InputReader(toys.points(), batch_size=16, transform=noise)},
    "stream": lambda: {"data": Stream()},
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_resume_is_bit_identical(tmp_path, device, program):
    for name, attempts in (("whole", [9]), ("resumed", [5, 9])):
        for steps in attempts:
            options = {"device": device, "deterministic": True, **PROGRAMS[program]()}
            toys.trainer(tmp_path / name, toys.noisy_net, steps=steps, **options).run()
    for file in ("model", "optimizer"):
        whole, resumed = (toys.weights(tmp_path / one, file=file) for one in ("whole", "resumed"))
        toys.assert_identical(whole, resumed)


def test_a_run_moves_between_the_device_and_the_cpu(tmp_path, device):
    for steps, one in ((3, device), (6, "cpu"), (9, device)):
        options = {"ema": 0.9, "loss": shifted_loss, "hooks": {"meddle": Meddler()}}
        run = toys.trainer(tmp_path, toys.noisy_net, steps=steps, device=one, **options).run()
    assert run.steps == [3, 6, 9]


def test_watching_changes_nothing(tmp_path, device):
    hooks = {
        "eval": every(2, toys.evaluator()),
        "histograms": every(2, glassrun.Histograms()),
        "probes": every(2, glassrun.ProbeSummaries("*")),
    }
    for name, watching in (("alone", {}), ("watched", hooks)):
        options = {"device": device, "deterministic": True, "hooks": watching, "steps": 5}
        toys.trainer(tmp_path / name, toys.noisy_net, **options).run()
    toys.assert_identical(toys.weights(tmp_path / "alone"), toys.weights(tmp_path / "watched"))


def test_evaluation_repeats_and_puts_the_devices_generator_back(device):
    model, module = toys.plain_net().to(device), torch.get_device_module(device)
    evaluator = toys.evaluator(loss=lambda model, batch: toys.loss(model, noise(batch, None)))
    first = evaluator.run(model)
    torch.rand(5, device=device)
    before = module.get_rng_state()
    assert evaluator.run(model) == first
    assert torch.equal(before, module.get_rng_state())


@pytest.mark.parametrize(
    ("spoil", "culprit"),
    [
        (lambda outputs: (outputs * 0).log(), "In the forward pass, log produced -inf"),
        (lambda outputs: (outputs * 0).sqrt(), "In the backward pass, SqrtBackward0"),
    ],
    ids=["forward", "backward"],
)
def test_the_nan_report_names_the_operation(tmp_path, device, spoil, culprit):
    def loss(model, batch):
        return spoil(model(batch["x"])).mean()

    with pytest.raises(glassrun.NonFiniteError, match=f"(?s){culprit}.*The batch is saved"):
        toys.trainer(tmp_path, loss=loss, device=device).run()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(1, 8), nn.LSTM(8, 8), nn.Linear(8, 3)])

    def forward(self, x):
        embed, lstm, head = self.layers
        return head(lstm(embed(x.T[..., None]))[0][-1])


@pytest.mark.parametrize("recompute", [False, True])
def test_an_lstm_keeps_its_small_gradients_in_bfloat16(tmp_path, device, recompute):
    def faint(model, batch):
        logits = model(batch["x"])
        types.add(logits.dtype)
        return 1e-9 * functional.cross_entropy(logits.float(), batch["y"])

    norms, types = {}, set()
    for precision in ("float32", "bfloat16"):
        options = {"device": device, "precision": precision, "steps": 1, "recompute": recompute}
        for step in toys.trainer(tmp_path / precision, Recurrent, faint, **options).iterate():
            norms[precision] = step.model.layers[1].weight_ih_l0.grad.norm().item()
    assert norms["bfloat16"] == pytest.approx(norms["float32"], rel=0.05, abs=0)
    assert types == {torch.float32, torch.bfloat16}
    assert "forward" not in vars(step.model.layers[1])


def test_a_run_logs_the_devices_memory(tmp_path, device):
    def ballasted():
        model = toys.plain_net()
        model.ballast = nn.Parameter(torch.zeros(1 << 20), requires_grad=False)
        return model

    toys.trainer(tmp_path, ballasted, device=device).run()
    (logged,) = read_scalars(tmp_path)["train"]["device_memory_gib"].values
    assert (
        4 << 20 <= logged * 2**30 <= 1.001 * torch.get_device_module(device).max_memory_allocated()
    )


def mostly_frozen():
    trunk = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))).requires_grad_(False)
    return nn.Sequential(nn.Linear(4, 512), trunk, nn.Linear(512, 3))


def test_a_mostly_frozen_model_trains_in_little_more_than_its_size(
    tmp_path, pretend, device, monkeypatch
):
    size = sum(weight.nbytes for weight in mostly_frozen().parameters())
    for steps in (4, 8):
        gc.collect()
        before = pretend.peak = pretend.held
        monkeypatch.setattr(pretend, "limit", before + 1.3 * size)
        options = {"ema": 0.9, "save_every": 2, "hooks": {"eval": every(2, toys.evaluator())}}
        run = toys.trainer(tmp_path, mostly_frozen, steps=steps, device=device, **options).run()
        print(f"Up to step {steps}, the peak is {(pretend.peak - before) / size:.3f} of the size.")
        assert run.steps[-1] == steps
        assert pretend.peak - before > size
        monkeypatch.undo()
        gc.collect()
        assert pretend.held - before < size / 10
