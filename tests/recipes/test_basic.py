import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import glassrun
from glassrun import Feature, Regression, Unlabelled
from glassrun.summary import read_events

COLOURS = ("red", "green", "blue")


class Houses(glassrun.Problem):
    """Large values, a category between two numbers, and a label of two columns."""

    def __init__(self, labelled):
        inputs, categories = ("area", "colour", "age"), {"colour": COLOURS}
        self.features = {
            "area": Feature("float32"),
            "colour": Feature("string"),
            "age": Feature("float32"),
            "prices": Feature("float32", (2,)),
        }
        self.kind = Unlabelled(inputs, categories=categories)
        if labelled:
            self.kind = Regression(inputs, "prices", categories=categories)

    def generate(self, split):
        random = np.random.default_rng(split == "train")
        for _ in range(200):
            area, age, colour = random.normal(900, 200), random.normal(), random.integers(3)
            prices = [300 * area + 50_000 * (colour == 1), age / 100]
            yield {"area": area, "colour": COLOURS[colour], "age": age, "prices": prices}


@pytest.fixture
def train(cli, tmp_path):
    def run(problem, model, hparams, status=0):
        if isinstance(problem, str):
            cli("datagen", "--problem", problem, "--data-dir", tmp_path)
        else:
            glassrun.datagen(problem, tmp_path)
        names = ("--problem", getattr(problem, "name", problem), "--model", model)
        folders = ("--data-dir", tmp_path, "--run-dir", tmp_path / "run")
        result = cli("train", *names, *folders, "--hparams", hparams, "--no-check", status=status)
        if status:
            return result.stderr
        scores = json.loads(cli("eval", "--run-dir", tmp_path / "run", "--json").stdout)
        return scores, glassrun.Run(tmp_path / "run")

    return run


def test_linear_recovers_the_plane_of_the_linear_problem(train):
    scores, run = train("linear", "linear", "train_steps=300,learning_rate=0.03")
    assert scores["mse"] == pytest.approx(0.01, rel=0.2)
    heights = run.load()(torch.cat([torch.zeros(1, 3), torch.eye(3)]))
    assert heights.tolist() == pytest.approx([1, 3, -2, 1.5], abs=0.02)


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_the_dense_models_classify_images(train, model):
    assert train("digits", model, "train_steps=150")[0]["accuracy"] > 0.9


def test_regression_takes_categories_and_predicts_in_the_labels_units(train):
    scores, _ = train(Houses(True), "mlp", "train_steps=150,hidden_sizes=[32],learning_rate=0.02")
    assert scores["mae"] < 3000


def test_a_problem_without_labels_is_sent_to_the_autoencoder(train):
    assert "autoencoder needs no labels" in train(Houses(False), "mlp", "train_steps=1", status=1)


def test_the_autoencoder_gives_back_numbers_and_categories(train):
    _, run = train(Houses(False), "autoencoder", "train_steps=200,code_size=6,hidden_sizes=[32]")
    rows = torch.tensor([[700.0, 2, 0.5], [1100, 0, -1], [900, 1, 0]])
    assert ((run.load()(rows) - rows).abs() <= torch.tensor([40, 0, 0.2])).all()
    assert run.load().encode(rows).shape == (3, 6)


def test_the_autoencoder_ignores_labels_and_shows_reconstructions_under_their_images(train):
    scores, run = train("digits", "autoencoder", "train_steps=150")
    assert scores["loss"] < 0.2 and "accuracy" not in scores
    *_, shown = read_events(run.path / "train", "reconstructions")
    above, below = np.split(np.asarray(Image.open(io.BytesIO(shown.value)), float), 2)
    assert 0.9 < np.corrcoef(above.ravel(), below.ravel())[0, 1] < 1


def test_plain_gradient_descent_fits_labels_of_any_size(train):
    scores, _ = train(Houses(labelled=True), "linear", "optimizer=sgd,train_steps=200")
    assert scores["r2"] > 0.99 and scores["loss"] < 0.01 and scores["mse"] > 1
