import csv
import json

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import GlassrunError, debug
from glassrun.debug._errors import intervals
from glassrun.debug._errors.search import highest


def columns(rng, count):
    colours = np.array(["red", "green", "blue", "grey"], object)
    income = np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(10, 1, count))
    ages, noise = rng.integers(18, 80, count), rng.normal(size=count)
    return {"age": ages, "income": income, "colour": rng.choice(colours, count), "noise": noise}


WEAK = {
    "a value": (["colour"], lambda c: c["colour"] == "blue"),
    "a range": (["age"], lambda c: (c["age"] >= 30) & (c["age"] < 40)),
    "missing": (["income"], lambda c: np.isnan(c["income"])),
    "a pair": (["age", "colour"], lambda c: (c["age"] > 55) & (c["colour"] == "red")),
}


@pytest.mark.parametrize("kind", WEAK)
@pytest.mark.parametrize("errors", ["wrong", "far"])
def test_a_planted_slice_is_found_first(kind, errors):
    own = columns(rng := np.random.default_rng(0), 3000)
    names, weak = WEAK[kind][0], WEAK[kind][1](own)
    values = (
        rng.exponential(1 + 2 * weak) if errors == "far" else rng.random(3000) < 0.1 + 0.35 * weak
    )
    found = next(highest(values * 1.0, own))
    rows = np.all([one.rows for one in found], axis=0)
    assert sorted(one.column for one in found) == names
    assert (rows & weak).sum() / (rows | weak).sum() > 0.75


DRAWS = {
    "common": lambda rng: rng.random(600) < 0.3,
    "rare": lambda rng: rng.random(600) < 0.02,
    "long tail": lambda rng: rng.lognormal(0, 1.5, 600),
    "changes": lambda rng: rng.choice([-1, 0, 1], 600, p=[0.02, 0.96, 0.02]),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_errors_that_fall_at_random_seldom_give_a_slice(kind):
    own = columns(rng := np.random.default_rng(0), 600)
    assert sum(any(highest(DRAWS[kind](rng) * 1.0, own)) for _ in range(60)) <= 3


@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (lambda rng: rng.choice([-1, 0, 1], 1000, p=[0.06, 0.9, 0.04]), -0.02),
        (lambda rng: rng.choice([-1, 0, 1], 60, p=[0.15, 0.8, 0.05]), -0.1),
        (lambda rng: rng.exponential(1.2, 100) - rng.exponential(1, 100), 0.2),
        (lambda rng: rng.normal(3, 1, 6), 3),
    ],
)
def test_the_interval_of_a_difference_covers_it_as_often_as_it_says(draw, truth):
    rng = np.random.default_rng(0)
    found = np.array([intervals.of_difference(draw(rng)) for _ in range(2000)])
    assert 0.935 < np.mean((found[:, 0] <= truth) & (truth <= found[:, 1])) < 0.97


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Its label follows x, but is a coin's in the north. Its price is far off where y is low."""
    folder, rng = tmp_path_factory.mktemp("slices"), np.random.default_rng(0)
    with (folder / "t.csv").open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["id", "x", "y", "region", "label", "price"])
        for number in range(2000):
            (x, y), region = rng.normal(size=2).round(3), rng.choice(["north", "east", "south"])
            label = rng.random() < 0.5 if region == "north" else x > 0
            price = 1000 * x + rng.normal(0, 900 if y < -0.7 else 50)
            writer.writerow([f"R{number}", x, y, region, ["no", "yes"][int(label)], round(price)])
    return folder


def trained(folder, name, label="label", steps=150, **options):
    ignored = ("id", *{"label", "price"} - {label})
    problem = glassrun.TableProblem(source=folder / "t.csv", label=label, ignore=ignored, **options)
    glassrun.datagen(problem, folder / f"{name}-data")
    names = {"problem": "table", "model": "linear", "data_dir": folder / f"{name}-data"}
    hparams = {"learning_rate": 0.05}
    return glassrun.train(
        run_dir=folder / name, train_steps=steps, check=False, hparams=hparams, **names
    )


def predictions(run, column):
    stored = run.records("eval").batch(range(run.data.sizes["eval"]))
    return stored, np.concatenate([one[column] for one in glassrun.predict(run, dict(stored))])


def test_eval_gives_the_true_count_and_error_of_each_slice(table, cli):
    stored, chosen = predictions(run := trained(table, "classes"), "class")
    wrong = chosen != np.array(["no", "yes"])[stored["label"]]
    north = stored["region"] == "north"
    found = json.loads(cli("eval", "--run-dir", run.path, "--json", "--slices").stdout)["slices"][0]
    assert (found["description"], found["count"]) == ("region is north", north.sum())
    assert [found["value"], found["elsewhere"]] == [wrong[north].mean(), wrong[~north].mean()]
    line = f"region is north: {wrong[north].mean():.1%} ({found['interval'][0]:.1%} to "
    assert line in cli("eval", "--run-dir", run.path).stdout

    stored, values = predictions(run := trained(table, "prices", "price"), "value")
    found = json.loads(cli("eval", "--run-dir", run.path, "--json", "--slices").stdout)["slices"][0]
    start, _, limit = found["description"].rpartition(" ")
    low = stored["y"] <= np.float32(limit)
    assert start == "y is at most" and -0.9 < float(limit) < -0.6 and found["count"] == low.sum()
    assert found["value"] == pytest.approx(abs(values - stored["price"])[low].mean(), 1e-4)


def test_two_runs_are_paired_by_line_and_the_better_is_named(table, cli):
    good, blind = trained(table, "good"), trained(table, "blind", inputs=("y", "region"))
    found = json.loads(cli("compare", blind.path, good.path, "--json").stdout)
    assert found["better"] == "b" and found["interval"][0] < found["b"] - found["a"] < -0.2
    assert found["count"] < good.data.sizes["eval"] and "both hold out" in found["notes"][0]
    twin = trained(table, "twin", steps=151)
    said = cli("compare", good.path, twin.path).stdout
    assert "train_steps" in said and "The difference could be chance." in said
    assert "chance" not in cli("compare", good.path, twin.path, "--quick").stdout
    other = trained(table, "other", "price", steps=1)
    assert "different kinds of question" in cli("compare", good.path, other.path).stderr


def test_the_examples_and_the_slice_that_changed_are_given(tmp_path):
    def run(name, blind_spot):
        data = toys.points(600)
        data["y"][(data["x"][:, 3] > 0.8) & blind_spot] = 2
        options = {"steps": 150, "optimizer": lambda m: torch.optim.Adam(m.parameters(), 0.03)}
        hooks = {"valid": glassrun.every(150, toys.evaluator(600, 100))}
        reader = glassrun.InputReader(data, batch_size=100)
        (trainer := toys.trainer(tmp_path / name, data=reader, hooks=hooks, **options)).run()
        return trainer

    a, b, held = run("a", False), run("b", True), toys.points(600, seed=1)
    models = (glassrun.Run(one.run_dir).load(toys.plain_net) for one in (a, b))
    before, after = (one(torch.tensor(held["x"])).argmax(1).numpy() != held["y"] for one in models)
    found = debug.compare(a, b)
    assert (found.a, found.b, found.better) == (before.mean(), after.mean(), "a")
    assert found.slices[0].description.startswith("x[3] is at least 0.")
    assert len(found.worsened) == 10 and (after & ~before)[found.worsened].all()
    assert f"spoils {(after & ~before).sum()}." in str(found)
    backwards = glassrun.InputReader({k: v[:99:-1].copy() for k, v in held.items()}, batch_size=64)
    b.hooks = {"valid": glassrun.every(150, glassrun.Evaluator(toys.loss, backwards))}
    found = debug.compare(a, b)
    assert (found.count, found.a, found.b) == (500, before[100:].mean(), after[100:].mean())
    others = glassrun.InputReader(held | {"x": toys.points(600, seed=2)["x"]}, batch_size=100)
    b.hooks = {"valid": glassrun.every(150, glassrun.Evaluator(toys.loss, others))}
    with pytest.raises(GlassrunError, match="inputs are unrelated"):
        debug.compare(a, b)


def test_a_scripts_texts_are_sliced_by_their_length(tmp_path):
    rng = np.random.default_rng(0)

    def reader(count):
        rows = [rng.integers(1, 3, length) for length in rng.integers(2, 40, count)]
        labels = [row[0] - 1 if len(row) < 30 else rng.integers(2) for row in rows]
        examples = [{"tokens": x, "y": y} for x, y in zip(rows, labels, strict=True)]
        return glassrun.InputReader(examples, batch_size=64)

    def loss(model, batch):
        return functional.cross_entropy(model(batch["tokens"][:, 0]), batch["y"])

    hooks = {"eval": glassrun.every(30, glassrun.Evaluator(loss, reader(400)))}
    options = {
        "steps": 30,
        "optimizer": lambda m: torch.optim.SGD(m.parameters(), 3),
        "check": False,
    }
    trainer = toys.trainer(
        tmp_path / "a", lambda: nn.Embedding(3, 2), loss, reader(200), hooks=hooks, **options
    )
    trainer.run()
    page = debug.report(trainer, tmp_path / "page.html").read_text("utf-8")
    assert any(f"the length of tokens is at least {length}" in page for length in (29, 30, 31))
