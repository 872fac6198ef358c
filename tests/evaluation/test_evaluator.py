import functools
import json
import threading
import time

import numpy as np
import pytest
import torch
import torchmetrics
import toys
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import Evaluator, GlassrunError, GlassrunWarning, InputReader, Run, every, supervised
from glassrun._training.evaluation.evaluator import describe
from glassrun.summary import read_scalars


@pytest.mark.parametrize("batch_size", [1, 7, 101, 500])
def test_classification_metrics_hold_at_any_batch_size(batch_size):
    data, model = toys.points(), toys.plain_net()
    loss = supervised(
        functional.cross_entropy,
        metrics={
            **{name: name for name in ("accuracy", "top_2", "confusion")},
            "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        },
        classes="abc",
    )
    results = Evaluator(loss, InputReader(data, batch_size=batch_size)).run(model)
    logits, labels = model(torch.tensor(data["x"])).detach(), torch.tensor(data["y"])
    whole = torchmetrics.functional
    options = {"task": "multiclass", "num_classes": 3}
    expected = {
        "examples": 101,
        "loss": functional.cross_entropy(logits, labels),
        "accuracy": whole.accuracy(logits, labels, **options),
        "top_2": (logits.argmin(1) != labels).float().mean(),
        "f1": whole.f1_score(logits, labels, average="macro", **options),
    }
    for name in ("precision", "recall"):
        values = getattr(whole, name)(logits, labels, average=None, **options)
        expected |= {f"{name}/{label}": value for label, value in zip("abc", values, strict=True)}
    assert results == pytest.approx({name: float(value) for name, value in expected.items()})


@pytest.mark.parametrize("batch_size", [1, 7, 101])
def test_regression_metrics_hold_far_from_zero(batch_size):
    rng = np.random.default_rng(0)
    true = 1e6 + rng.normal(size=(101, 2))
    errors = rng.normal(size=(101, 2)) / 2
    loss = supervised(functional.mse_loss, metrics=["mse", "mae", "r2"])
    reader = InputReader({"x": true + errors, "y": true}, batch_size=batch_size)
    results = Evaluator(loss, reader).run(nn.Identity())
    assert results["mse"] == pytest.approx(np.mean(errors**2))
    assert results["mae"] == pytest.approx(np.mean(abs(errors)))
    assert results["r2"] == pytest.approx(np.mean(1 - np.mean(errors**2, 0) / true.var(0)))


@pytest.mark.parametrize("batch_size", [1, 3, 4])
@pytest.mark.parametrize(
    ("criterion", "outputs", "targets"),
    [
        (nn.BCEWithLogitsLoss(), [[2], [0.3], [-1], [-1]], [[1.0], [1], [0], [1]]),
        (functional.binary_cross_entropy, [0.9, 0.3, 0.1, 0.2], [1.0, 0, 0, 1]),
        (
            nn.CrossEntropyLoss(),
            [[2.0, 0], [0, 2], [1, 0], [1, 0]],
            [[1.0, 0], [0, 1], [1, 0], [0, 1]],
        ),
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 9])),
            [[2.0, 0], [0, 2], [1, 0], [1, 0]],
            [0, 1, 0, 1],
        ),
        (functional.cross_entropy, [[2.0, 0], [0, 2], [1, 0], [1, 0], [1, 0]], [0, 1, 0, -100, 1]),
        (
            functools.partial(functional.cross_entropy, reduction="mean"),
            [[2.0, 0], [0, 2], [1, 0], [1, 0], [1, 0]],
            [0, 1, 0, -100, 1],
        ),
        (
            nn.KLDivLoss(reduction="batchmean"),
            [[2.0, 0], [0, 2], [1, 0], [1, 0]],
            [[1.0, 0], [0, 1], [1, 0], [0, 1]],
        ),
        (nn.NLLLoss(ignore_index=2), [[2.0, 0], [0, 2], [1, 0], [1, 0], [1, 0]], [0, 1, 0, 2, 1]),
    ],
)
def test_each_form_of_label_scores_as_one_whole_batch_does(criterion, outputs, targets, batch_size):
    data = {"x": torch.tensor(outputs), "y": torch.tensor(targets)}
    loss = supervised(criterion, metrics=["accuracy", "confusion"])
    results = Evaluator(loss, InputReader(data, batch_size=batch_size)).run(nn.Identity())
    assert results["loss"] == pytest.approx(criterion(data["x"], data["y"]).item())
    assert (results["accuracy"], results["recall/0"]) == (0.75, 1)


def test_a_criterion_that_sums_is_refused():
    with pytest.raises(GlassrunError, match="reduction='sum'"):
        supervised(nn.MSELoss(reduction="sum"))


def test_a_label_may_be_several_tensors():
    loss = supervised(lambda outputs, bounds: outputs.clamp(*bounds).mean())
    assert loss(nn.Identity(), (torch.zeros(3), (torch.ones(3), 2 * torch.ones(3))))["loss"] == 1


def test_a_class_called_examples_is_not_printed_as_a_problem():
    assert "\n" not in describe("eval", 1, {"examples": 9, "loss": 0.5, "recall/examples": 1.0})


def test_entries_that_are_no_metrics_are_ignored():
    def loss(model, batch):
        return {"loss": toys.loss(model, batch), "logits": model(batch["x"]), "cache": None}

    assert set(toys.evaluator(batch_size=1, loss=loss).run(toys.plain_net())) == {
        "loss",
        "examples",
    }


def test_each_submodule_gets_its_own_mode_back():
    model = toys.noisy_net()
    model[1].eval()
    assert toys.evaluator().run(model) == toys.evaluator().run(model)
    assert [layer.training for layer in model] == [True, False, True, True]


def test_only_a_capped_evaluation_is_marked_partial():
    model = toys.plain_net()
    capped = toys.evaluator(max_batches=2).run(model)
    assert (capped["examples"], capped["partial"]) == (32, True)
    assert "partial" not in toys.evaluator(max_batches=3).run(model)


@pytest.mark.parametrize(
    ("criterion", "outputs", "targets", "message"),
    [
        (nn.MSELoss(), (5, 1), torch.zeros(5), r"'y' of shape \[5\].*shape \[5, 1\]"),
        (lambda a, b: (a - b).mean(), (5, 1), torch.zeros(5), r"\[5\].*\[5, 1\]"),
        (functional.l1_loss, (5, 3), torch.zeros(5, 1), r"\[5, 1\].*\[5, 3\]"),
        (functional.cross_entropy, (5, 3), torch.full((5,), 7), r"'y'.*\[5, 3\].*7"),
    ],
)
def test_a_label_that_the_loss_cannot_take_is_named(criterion, outputs, targets, message):
    with pytest.raises(GlassrunError, match=message):
        supervised(criterion)(nn.Identity(), {"x": torch.zeros(outputs), "y": targets})


def test_several_named_sets_write_their_own_folders(tmp_path):
    hooks = {"eval": every(5, toys.evaluator()), "hard": every(10, toys.evaluator(11))}
    toys.trainer(tmp_path, hooks=hooks).run()
    logged = read_scalars(tmp_path)
    assert [list(logged[name]["loss"].steps) for name in hooks] == [[5, 10], [10]]
    assert json.loads((tmp_path / "hard/00000010.json").read_text())["examples"] == 11


def test_a_watcher_scores_each_checkpoint_once_across_its_restarts(tmp_path):
    def watch():
        return [result["step"] for result in toys.evaluator().watch(tmp_path, toys.plain_net)]

    toys.trainer(tmp_path, save_every=5).run()
    assert (watch(), watch()) == ([5, 10], [])
    toys.trainer(tmp_path, steps=12).run()
    assert watch() == [12]
    assert list(read_scalars(tmp_path, purge=False)["eval"]["loss"].steps) == [5, 10, 12]


def test_a_watcher_started_first_waits_and_ends_with_training(tmp_path, capsys):
    scored = []
    watcher = threading.Thread(
        target=toys.evaluator().watch,
        args=(tmp_path, toys.plain_net()),
        kwargs={"on_result": scored.append},
        daemon=True,
    )
    watcher.start()
    while "Waiting for training to start" not in capsys.readouterr().err:
        time.sleep(0.01)
    for step in toys.trainer(tmp_path, save_every=5).iterate():
        while step.number == 7 and not scored and watcher.is_alive():
            time.sleep(0.01)
    watcher.join(60)
    assert not watcher.is_alive()
    assert [result["step"] for result in scored] == [5, 10]
    assert "Training has ended" in capsys.readouterr().err


def test_a_watcher_survives_a_checkpoint_pruned_under_it(tmp_path):
    run = toys.trainer(tmp_path, save_every=5).run()

    def pruning_net():
        run._store.checkpoints.remove([tmp_path / "checkpoints/00000005"])
        return toys.plain_net()

    assert [result["step"] for result in toys.evaluator().watch(tmp_path, pruning_net)] == [10]


def test_a_watcher_passes_over_a_damaged_checkpoint(tmp_path):
    toys.trainer(tmp_path, save_every=5).run()
    (tmp_path / "checkpoints/00000005/model.safetensors").write_bytes(b"")
    with pytest.warns(GlassrunWarning, match="damaged"):
        assert len(toys.evaluator().watch(tmp_path, toys.plain_net)) == 1


def test_a_watcher_leaves_the_inline_evaluators_event_file_alone(tmp_path):
    toys.trainer(tmp_path, hooks={"eval": every(10, toys.evaluator(max_batches=1))}).run()
    toys.evaluator().watch(tmp_path, toys.plain_net)
    assert {"eval", "eval/watch"} <= set(read_scalars(tmp_path))
    assert json.loads((tmp_path / "eval/00000010.json").read_text())["examples"] == 37


def test_an_average_is_the_mean_of_its_checkpoints(tmp_path):
    run = toys.trainer(tmp_path, toys.noisy_net, save_every=5).run()
    glassrun.average_checkpoints(run)
    averaged = run.load(toys.noisy_net, step="average").state_dict()
    first, last = toys.weights(tmp_path, 5), toys.weights(tmp_path, 10)
    torch.testing.assert_close(averaged["0.weight"], (first["0.weight"] + last["0.weight"]) / 2)
    assert averaged["1.num_batches_tracked"] == 10
    assert Run(tmp_path).steps == [5, 10]


def test_an_average_of_a_run_with_ema_is_of_the_weights_that_are_loaded(tmp_path):
    def net():
        model = toys.noisy_net()
        model[0].requires_grad_(False)
        return model

    run = toys.trainer(tmp_path, net, save_every=5, ema=0.9, optimizer=toys.sgd).run()
    glassrun.average_checkpoints(run)
    first, last, mean = (run.load(net, step=step).state_dict() for step in (5, 10, "average"))
    assert not torch.allclose(last["3.weight"], toys.weights(tmp_path, 10)["3.weight"])
    for name in ("0.weight", "1.running_mean", "3.weight"):
        torch.testing.assert_close(mean[name], (first[name] + last[name]) / 2)


def test_a_run_from_python_says_that_it_needs_its_model(tmp_path):
    run = toys.trainer(tmp_path).run()
    with pytest.raises(GlassrunError, match="only a registered model"):
        run.load()
    with pytest.raises(GlassrunError, match=r"no checkpoint 3. It has the steps \[10\]"):
        run.load(toys.plain_net, step=3)
    with pytest.raises(GlassrunError, match="no checkpoint 0"):
        run.checkpoint(0)


def test_a_fits_damaged_results_do_not_make_its_latest_checkpoint_the_best(tmp_path):
    run = toys.trainer(tmp_path, save_every=5).run()
    run.config["default_checkpoint"] = "best"
    assert run.checkpoint().name == "00000010"
    run._store.write_results("eval", 5, {"loss": 1.0})
    assert run.checkpoint().name == "00000005"
    (tmp_path / "eval/00000005.json").write_text("{")
    with pytest.raises(GlassrunError, match="00000005.json is damaged"):
        run.checkpoint()
