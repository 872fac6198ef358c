import itertools
import json
import shutil
from datetime import timedelta

import pytest
import torch
import toys
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import glassrun
from glassrun import GlassrunError, GlassrunWarning, InputReader, Mean, Run, every
from glassrun.summary import read_scalars


def test_it_takes_the_steps_of_a_bare_loop(tmp_path):
    model, twin = toys.plain_net(), toys.plain_net()
    twin.load_state_dict(model.state_dict())
    reader = InputReader(toys.points(), batch_size=16, seed=3)
    optimizer = torch.optim.AdamW(twin.parameters())
    for batch in itertools.islice(reader, 10):
        optimizer.zero_grad()
        toys.loss(twin, batch).backward()
        optimizer.step()
    toys.trainer(tmp_path, model, data=reader).run()
    toys.assert_identical(toys.weights(tmp_path), dict(twin.state_dict()))


def uneven_tokens(model, batch):
    losses = functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
    counted = batch["x"][:, 3] > 0
    return Mean(losses[counted].sum(), counted.sum())


@pytest.mark.parametrize("loss", [toys.loss, uneven_tokens])
@pytest.mark.parametrize("microbatches", [4, 5])
def test_micro_batches_give_the_gradients_of_the_whole_batch(tmp_path, loss, microbatches):
    model, reader = toys.plain_net(), InputReader(toys.points(), batch_size=32, seed=0)
    whole = loss(model, next(iter(reader)))
    whole = whole.compute() if isinstance(whole, Mean) else whole
    expected = torch.autograd.grad(whole, model.parameters())
    trainer = toys.trainer(tmp_path, model, loss, reader, steps=1, microbatches=microbatches)
    (step,) = trainer.iterate()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
    assert step.metrics["loss"] == pytest.approx(whole.item())


def test_clipping_bounds_the_update_and_the_unclipped_norm_is_logged(tmp_path):
    model = toys.plain_net()
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    toys.trainer(tmp_path, model, steps=1, optimizer=toys.sgd, clip_norm=0.01).run()
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.001, rel=1e-3)
    assert read_scalars(tmp_path)["train"]["gradient_norm"].values[0] > 0.1


def test_the_schedule_scales_every_optimizer(tmp_path):
    def optimizers(model):
        return toys.sgd(model[0]), torch.optim.Adam(model[2].parameters(), lr=0.5)

    schedule = glassrun.Schedule("linear", warmup=2)
    toys.trainer(tmp_path, steps=6, optimizer=optimizers, schedule=schedule, log_every=1).run()
    logged = read_scalars(tmp_path)["train"]
    factors = [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert list(logged["learning_rate"].values) == pytest.approx([0.1 * f for f in factors])
    assert list(logged["learning_rate/group_1"].values) == pytest.approx([0.5 * f for f in factors])


def test_a_schedule_holds_its_peak_before_it_decays():
    schedule = glassrun.Schedule("linear", warmup=2, hold=0.6, steps=10)
    assert [schedule(step) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    with pytest.raises(GlassrunError, match="'constant'"):
        glassrun.Schedule(hold=0.5)


def test_the_usual_curves_need_no_set_up(tmp_path):
    toys.trainer(tmp_path, steps=25).run()
    logged = read_scalars(tmp_path)["train"]
    tags = {"loss", "learning_rate", "gradient_norm", "examples_per_second", "data_wait_share"}
    assert set(logged) == tags
    assert list(logged["loss"].steps) == [10, 20, 25]
    assert all(0 < share < 1 for share in logged["data_wait_share"].values)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_low_precision_computes_in_that_type_and_learns(tmp_path, precision):
    def loss(model, batch):
        outputs = model(batch["x"])
        assert outputs.dtype == getattr(torch, precision)
        return functional.cross_entropy(outputs, batch["y"])

    options = {"steps": 80, "optimizer": toys.sgd}
    low = toys.trainer(tmp_path / "low", loss=loss, precision=precision, **options).run()
    full = toys.trainer(tmp_path / "full", **options).run()
    scores = [toys.evaluator().run(run.load(toys.plain_net))["loss"] for run in (low, full)]
    assert scores[0] == pytest.approx(scores[1], rel=0.05)


def test_float16_overflows_lower_the_scale_and_are_no_error(tmp_path):
    def steep(model, batch):
        return 1000 * toys.loss(model, batch)

    toys.trainer(tmp_path, loss=steep, precision="float16", steps=20).run()
    assert read_scalars(tmp_path)["train"]["loss_scale"].values[-1] < 2**10
    assert all(weight.isfinite().all() for weight in toys.weights(tmp_path).values())


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({"steps": None, "epochs": 2}, 13),
        ({"steps": 5, "epochs": 2}, 5),
        ({"steps": None, "seconds": 1e-6}, 1),
        ({"steps": None, "tolerance": 10.0}, 100),
        ({"hooks": {"stop": lambda step: step.number == 4 and step.stop()}}, 4),
    ],
)
def test_it_stops_and_stays_stopped(tmp_path, capsys, options, last):
    assert toys.trainer(tmp_path, **options).run().steps == [last]
    assert toys.trainer(tmp_path, **options).run().steps == [last]
    assert f"already finished, at step {last}" in capsys.readouterr().err


def scripted(values):
    return every(1, lambda step: {"accuracy": values[step.number - 1]})


def test_patience_counts_across_a_resume(tmp_path):
    options = {
        "hooks": {"eval": scripted([1, 3, 2, 2, 1, 9])},
        "monitor": "accuracy",
        "patience": 3,
    }
    for step in toys.trainer(tmp_path, **options).iterate():
        if step.number == 3:
            break
    assert toys.trainer(tmp_path, **options).run().steps == [2, 3, 5]


def test_the_last_few_and_the_best_are_kept(tmp_path):
    def loss(model, batch):
        return {"loss": toys.loss(model, batch), "error": abs(len(seen) - 3)}

    seen = []
    hooks = {"count": seen.append, "eval": every(1, toys.evaluator(loss=loss))}
    run = toys.trainer(tmp_path, hooks=hooks, monitor="error", save_every=1, keep=2).run()
    assert run.steps == [3, 9, 10]
    assert run.checkpoint("best").name == "00000003"


def test_hooks_run_by_step_by_time_and_once_at_the_end(tmp_path):
    seen = {"four": [], "five": [], "hourly": [], "instant": []}
    periods = [4, 5, timedelta(hours=1), timedelta(microseconds=1)]
    hooks = {
        name: every(period, lambda step, name=name: seen[name].append(step.number))
        for name, period in zip(seen, periods, strict=True)
    }
    toys.trainer(tmp_path, hooks=hooks).run()
    assert seen == {"four": [4, 8, 10], "five": [5, 10], "hourly": [10], "instant": [*range(1, 11)]}


def test_saving_by_time(tmp_path):
    run = toys.trainer(tmp_path, steps=3, save_every=timedelta(microseconds=1)).run()
    assert run.steps == [1, 2, 3]


def test_a_hooks_summary_gets_the_trainers_step(tmp_path):
    toys.trainer(tmp_path, hooks={"h": every(5, lambda s: s.writer.add_scalar("mine", 1))}).run()
    assert list(read_scalars(tmp_path)["train"]["mine"].steps) == [5, 10]


def test_watching_does_not_change_the_weights(tmp_path):
    hooks = {
        "eval": every(2, toys.evaluator()),
        "histograms": every(3, glassrun.Histograms()),
        "profile": every(4, glassrun.Profile(steps=2)),
        "noise": lambda step: torch.rand(5),
    }
    toys.trainer(tmp_path / "a", toys.noisy_net, ema=0.9).run()
    toys.trainer(
        tmp_path / "b", toys.noisy_net, ema=0.9, hooks=hooks, log_every=1, save_every=1
    ).run()
    for file in ("model", "average"):
        toys.assert_identical(*(toys.weights(tmp_path / run, file=file) for run in "ab"))
    trace = json.loads((tmp_path / "b/profile/00000004.trace.json").read_text())
    assert sum("Optimizer.step" in event.get("name", "") for event in trace["traceEvents"]) == 2


def test_the_moving_average_is_what_is_evaluated_and_loaded(tmp_path):
    model = toys.plain_net()
    average = model[0].weight.detach().clone()
    hooks = {"eval": every(10, toys.evaluator())}
    for step in toys.trainer(tmp_path, model, ema=0.3, optimizer=toys.sgd, hooks=hooks).iterate():
        average.lerp_(model[0].weight.detach(), 1 - min(0.3, step.number / (9 + step.number)))
    run = Run(tmp_path)
    torch.testing.assert_close(run.load(toys.plain_net)[0].weight, average)
    toys.assert_identical(run.load(toys.plain_net, averaged=False)[0].weight, model[0].weight)
    inline = json.loads((tmp_path / "eval/00000010.json").read_text())
    assert inline == {"step": 10, **toys.evaluator().run(run.load(toys.plain_net))}


def test_a_changed_learning_rate_is_applied_and_announced(tmp_path, capsys):
    toys.trainer(tmp_path, optimizer=toys.sgd).run()
    toys.trainer(tmp_path, steps=20, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0)).run()
    notices = capsys.readouterr().err
    assert "from step 10" in notices
    assert "learning rate changes from 0.1 to 0" in notices
    toys.assert_identical(toys.weights(tmp_path, 10), toys.weights(tmp_path, 20))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "trainer.seed: 0 -> 1"),
        ({"data": InputReader(toys.points(), batch_size=8)}, "data.batch_size: 16 -> 8"),
        ({"data": InputReader(toys.points(seed=5), batch_size=16)}, "data.sample"),
        ({"optimizer": toys.sgd}, "AdamW.*SGD"),
        ({"model": toys.noisy_net}, "1.running_mean: only in the model"),
        ({"resume": "never"}, "already holds a run"),
    ],
)
def test_a_changed_run_is_refused_and_left_as_it_was(tmp_path, change, message):
    before = toys.trainer(tmp_path).run().config
    with pytest.raises(GlassrunError, match=message):
        toys.trainer(tmp_path, steps=20, **change).run()
    assert Run(tmp_path).config == before


def test_a_losss_own_weight_and_a_thawed_layer_survive_a_resume(tmp_path):
    def net():
        model = toys.plain_net()
        model[0].requires_grad_(False)
        return model

    def train(name, steps):
        warmth = nn.Parameter(torch.ones(()))
        toys.trainer(
            tmp_path / name,
            net,
            lambda model, batch: functional.cross_entropy(model(batch["x"]) * warmth, batch["y"]),
            optimizer=lambda model: torch.optim.SGD([*model.parameters(), warmth], 0.1),
            hooks={"thaw": lambda step: step.number == 2 and step.model.requires_grad_(True)},
            steps=steps,
        ).run()
        return toys.weights(tmp_path / name)

    train("resumed", 4)
    toys.assert_identical(train("resumed", 8), train("whole", 8))


def test_one_changed_label_is_changed_data(tmp_path):
    toys.trainer(tmp_path).run()
    data = toys.points()
    data["y"][51] = 2 - data["y"][51] // 2 * 2
    with pytest.raises(GlassrunError, match="data.sample"):
        toys.trainer(tmp_path, data=InputReader(data, batch_size=16), steps=20).run()


def test_a_moved_run_resumes(tmp_path):
    toys.trainer(tmp_path / "whole", toys.noisy_net, steps=20).run()
    toys.trainer(tmp_path / "here", toys.noisy_net).run()
    shutil.move(tmp_path / "here", tmp_path / "there")
    toys.trainer(tmp_path / "there", toys.noisy_net, steps=20).run()
    toys.assert_identical(toys.weights(tmp_path / "whole"), toys.weights(tmp_path / "there"))


def test_a_warm_start_says_what_did_not_fit(tmp_path):
    toys.trainer(tmp_path / "a").run()
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5))
    model[0].requires_grad_(False)
    with pytest.warns(GlassrunWarning, match=r"2.weight: \[3, 8\] in the checkpoint, \[5, 8\]"):
        toys.trainer(tmp_path / "b", model, warm_start=tmp_path / "a").run()
    toys.assert_identical(*(toys.weights(tmp_path / run)["0.weight"] for run in "ab"))


def test_frozen_weights_can_be_left_out(tmp_path):
    def net():
        model = toys.plain_net()
        model[0].requires_grad_(False)
        return model

    whole = toys.trainer(tmp_path / "a", net, steps=20).run()
    for steps in (10, 20):
        slim = toys.trainer(tmp_path / "b", net, steps=steps, save_frozen=False).run()
    assert set(toys.weights(slim.path)) == {"2.weight", "2.bias"}
    toys.assert_identical(slim.load(net).state_dict(), whole.load(net).state_dict())


def test_checkpoints_move_between_compiled_and_eager_runs(tmp_path):
    toys.trainer(tmp_path / "a", steps=15).run()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        toys.trainer(tmp_path / "b", steps=5, compile=True).run()
        toys.trainer(tmp_path / "b", lambda: torch.compile(toys.plain_net())).run()
    toys.trainer(tmp_path / "b", steps=15).run()
    torch.testing.assert_close(toys.weights(tmp_path / "a"), toys.weights(tmp_path / "b"))


def test_a_data_loader_trains_for_whole_epochs(tmp_path):
    dataset = TensorDataset(*map(torch.from_numpy, toys.points().values()))
    loss = glassrun.supervised(nn.CrossEntropyLoss())
    trainer = toys.trainer(tmp_path, loss=loss, data=DataLoader(dataset, 20), steps=None, epochs=2)
    assert trainer.run().steps == [12]


class Counting:
    position = 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            yield toys.points(8, seed=self.position)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_an_iterable_with_state_resumes_exactly(tmp_path):
    toys.trainer(tmp_path / "a", data=Counting(), steps=12).run()
    for steps in (3, 5, 12):
        toys.trainer(tmp_path / "b", data=Counting(), steps=steps).run()
    toys.assert_identical(toys.weights(tmp_path / "a"), toys.weights(tmp_path / "b"))


def test_a_generator_that_ends_ends_the_run(tmp_path):
    assert toys.trainer(tmp_path, data=(toys.points(8) for _ in range(3))).run().steps == [3]


def test_a_model_that_cannot_be_traced_trains_with_a_warning(tmp_path):
    class Untraceable(nn.Linear):
        def forward(self, x):
            if not self.training:
                raise RuntimeError("only for training")
            return super().forward(x)

    with pytest.warns(GlassrunWarning, match="no graph"):
        assert toys.trainer(tmp_path, Untraceable(4, 3)).run().steps == [10]


def test_a_second_trainer_is_refused(tmp_path):
    first = toys.trainer(tmp_path).iterate()
    next(first)
    with pytest.raises(GlassrunError, match="Another trainer"):
        toys.trainer(tmp_path).run()
    first.close()
    assert toys.trainer(tmp_path).run().steps == [1, 10]


@pytest.mark.parametrize("name", ["checkpoints/00000001/notes.txt", "run.json", "train/cat.png"])
def test_other_peoples_files_are_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(GlassrunError, match=name.split("/")[0]):
        toys.trainer(tmp_path, keep=1).run()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "'steps' cannot be 0"),
        ({"precision": "fp16"}, "'float16'"),
        ({"loss": nn.CrossEntropyLoss()}, "supervised"),
        ({"optimizer": torch.optim.Adam}, "function of the model"),
        ({"data": InputReader({"x": torch.ones(4, 4).double()}, batch_size=2)}, "float64"),
        ({"patience": 2}, "patience needs"),
        ({"hooks": {"../x": print}}, "cannot be named"),
        ({"data": toys.points()}, "InputReader"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"optimizer": lambda _: toys.sgd(toys.plain_net())}, "none of the model's"),
        ({"loss": lambda model, batch: model(batch["x"])}, r"shape \[16, 3\]"),
        ({"loss": lambda model, batch: toys.loss(model, batch).detach()}, "does not depend"),
        ({"loss": lambda m, b: functional.mse_loss(m(b["x"])[:, :1], b["x"][:, 0])}, "broadcasts"),
        ({"hooks": {"eval": toys.evaluator()}, "monitor": "min:los"}, "Did you mean 'loss'"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(GlassrunError, match=message):
        toys.trainer(tmp_path, **options).run()
