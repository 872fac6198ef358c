import json

import numpy as np
import pandas as pd
import pytest
import torch
from quick_runs import train
from torch.nn import functional

import glassrun
from glassrun import Feature, GlassrunError, GlassrunWarning

POINTS = np.random.default_rng(0).normal(size=(400, 3)).astype("float32")


def problem(kind, labels, **columns):
    columns = {**(columns or {"x": POINTS}), "y": labels}

    class Given(glassrun.Problem):
        def generate(self, split):
            for row in range(300) if split == "train" else range(300, 400):
                yield {name: values[row] for name, values in columns.items()}

    Given.kind = kind
    Given.features = {
        name: Feature("string" if one.dtype.kind == "U" else one.dtype, one.shape[1:])
        for name, one in columns.items()
    }
    return Given()


def scores(cli, run):
    return json.loads(cli("eval", "--run-dir", run.path, "--json").stdout)


def test_several_labels_are_learned_scored_and_predicted_by_name(cli, tmp_path):
    kind = glassrun.MultiLabel("x", "y", ["left", "up"])
    given = problem(kind, (POINTS[:, :2] > 0).astype("uint8"))
    run = train(tmp_path, given, "linear", steps=80, learning_rate=0.2)
    results = scores(cli, run)
    assert min(results[name] for name in ("f1", "f1_micro", "auc", "average_precision")) > 0.95
    (found,) = glassrun.predict(run, np.array([[2.0, 2, 0], [-2, 2, 0], [-2, -2, 0]]))
    assert found["classes"].tolist() == ["left|up", "up", ""]
    assert (found["probability.left"] > 0.5).tolist() == [True, False, False]


def test_several_targets_are_scored_and_predicted_by_name(cli, tmp_path):
    kind = glassrun.Regression("x", "y", targets=["price", "share"])
    targets = (POINTS[:, :2] * [1000, 0.01] + [5000, 0]).astype("float32")
    run = train(tmp_path, problem(kind, targets), "linear", steps=100, learning_rate=0.1)
    (found,), results = glassrun.predict(run, POINTS[300:]), scores(cli, run)
    for at, name in enumerate(kind.targets):
        error = np.sqrt(np.mean((found[f"value.{name}"] - targets[300:, at]) ** 2))
        assert results[f"rmse/{name}"] == pytest.approx(error, rel=0.01)
        assert error < 0.05 * targets[:, at].std()


@pytest.mark.parametrize("weights", ["balanced", (1, 9)])
def test_class_weights_weigh_the_loss_and_find_the_rare_class(cli, tmp_path, weights):
    labels = (POINTS[:, 0] + np.random.default_rng(1).normal(size=400) > 1.8).astype("int64")
    given = problem(glassrun.Classification("x", "y", 2), labels)
    options = {"steps": 80, "learning_rate": 0.1}
    plain = scores(cli, train(tmp_path / "a", given, "linear", **options))
    run = train(tmp_path / "b", given, "linear", class_weights=weights, **options)
    weighted = scores(cli, run)
    assert weighted["recall/1"] > plain["recall/1"] + 0.2
    each = torch.tensor(1 / np.bincount(labels[:300]) if weights == "balanced" else weights)
    logits = run.load()(torch.tensor(POINTS[300:]))
    expected = functional.cross_entropy(logits, torch.tensor(labels[300:]), each.float())
    assert weighted["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "labels", "hparams", "message"),
    [
        (glassrun.MultiLabel("x", "y", "ab"), np.full((400, 2), 2), {}, "a 0 or a 1"),
        (glassrun.MultiLabel("x", "y", "abc"), np.ones((400, 2), int), {}, r"needs \[3\]"),
        (glassrun.Regression("x", "y", targets="ab"), POINTS, {}, "there are 2 targets"),
        (glassrun.Regression("x", "y"), POINTS, {"class_weights": "balanced"}, "needs classes"),
        (
            glassrun.Classification("x", "y", 3),
            np.arange(400) % 3,
            {"class_weights": [1, 2]},
            "2 values, and there are 3 classes",
        ),
    ],
)
def test_labels_and_weights_that_do_not_fit_are_refused(tmp_path, kind, labels, hparams, message):
    with pytest.raises(GlassrunError, match=message):
        train(tmp_path, problem(kind, labels), "linear", **hparams)


def test_a_column_that_never_varied_does_not_move_predictions(tmp_path):
    year = np.where(np.arange(400) % 3, 2023, np.nan).astype("float32")
    given = problem(glassrun.Regression(("x", "year"), "y"), POINTS[:, 0], x=POINTS, year=year)
    run = train(tmp_path, given, "linear")
    (found,) = glassrun.predict(run, {"x": np.ones((2, 3)), "year": [2023, 2026]})
    assert found["value"][0] == found["value"][1]


CLASSES = np.sort(np.arange(400) % 100 > 60).astype("int64")


@pytest.mark.parametrize(
    ("labels", "leak"),
    [
        (CLASSES, np.where(CLASSES, "yes", "no")),
        (CLASSES, CLASSES * 9 + POINTS[:, 1]),
        (POINTS[:, 2], np.exp(POINTS[:, 2])),
    ],
)
def test_a_column_that_gives_the_label_away_is_named_and_no_other(tmp_path, labels, leak):
    columns = {"telling": labels * 2 + POINTS[:, 0], "same": 0, "leak": leak, "y": labels}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv")
    with pytest.warns(GlassrunWarning, match="'leak' alone all but gives away 'y'") as caught:
        glassrun.datagen("table", tmp_path / "data", source=tmp_path / "a.csv")
    assert len(caught) == 1
