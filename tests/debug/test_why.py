import json
import shlex

import numpy as np
import pytest
import torch
import toys
import troubled
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import GlassrunError, debug
from glassrun.debug._why import reversal

COUNT, COPIES = 300, [3, 77, 150, 201, 299]
ASKED = {"x": np.array([[2, 2, -2.5, 2.5]], "float32"), "y": np.array([1])}


def planted():
    data = toys.points(COUNT)
    noise = np.random.default_rng(1).normal(0, 0.05, (len(COPIES), 4))
    data["x"][COPIES], data["y"][COPIES] = ASKED["x"] + noise, 0
    return data


def net():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))


def trained(run_dir, data=None, **options):
    reader = glassrun.InputReader(data or planted(), batch_size=25)
    options = {
        "model": net,
        "steps": 96,
        "optimizer": troubled.adam(0.03),
        "check": False,
    } | options
    (trainer := toys.trainer(run_dir, data=reader, **options)).run()
    return trainer


def loss_of(trainer, batch=ASKED):
    model = glassrun.Run(trainer.run_dir).load(trainer.model)
    return toys.loss(model, {k: torch.tensor(v) for k, v in batch.items()}).item()


def test_planted_copies_are_named_and_the_proof_is_what_a_fork_gives(tmp_path):
    trainer = trained(tmp_path / "run", ema=0.9, clip_norm=0.5, microbatches=2, save_every=40)
    before = troubled.contents(tmp_path)
    found = debug.why(trainer, ASKED, top=5)
    assert troubled.contents(tmp_path) == before
    assert sorted(found.examples) == COPIES and (found.method, found.notes) == (
        "differentiated",
        [],
    )
    assert found.answer.endswith("wrong") and found.answer_without.endswith("right")
    assert found.answer_without_random.endswith("wrong") and "and by more than random" in str(found)
    assert found.loss == pytest.approx(loss_of(trainer))
    proofs = {"worst": found.loss_without, "random": found.loss_without_random}
    for (name, loss), left in zip(proofs.items(), (COPIES, found.random_examples), strict=True):
        (fork := debug.fork(trainer, tmp_path / name, step=0, skip_examples=left)).run()
        assert loss == pytest.approx(loss_of(fork))
    assert "Example 77" in found._repr_html_()


def by_hand(model, batch):
    return -model(batch["x"]).log_softmax(1).gather(1, batch["y"][:, None]).mean()


def flattened_and_repeated(model, batch):
    logs = model(batch["x"]).log_softmax(1).repeat(2, 1)
    labels = torch.cat([batch["y"], batch["y"].view(-1, 1).t()[0]])
    return glassrun.Mean(functional.nll_loss(logs, labels, reduction="sum"), len(labels))


def muon(model):
    return [glassrun.Muon([model[0].weight], lr=0.01), torch.optim.Adam([model[0].bias], 0.01)]


def built(kind, **settings):
    return {"optimizer": lambda model: kind(model.parameters(), **settings)}


STYLES = {
    "SGD": built(torch.optim.SGD, lr=0.2, weight_decay=0.05),
    "momentum": built(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.3),
    "Nesterov": built(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "Adam": built(torch.optim.Adam, lr=0.03, weight_decay=0.02),
    "AdamW": built(torch.optim.AdamW, lr=0.03, weight_decay=1.0, fused=True),
    "Muon": {"optimizer": muon},
    "clipped": {"clip_norm": 0.1} | built(torch.optim.SGD, lr=0.5),
    "averaged and scheduled": {
        "ema": 0.99,
        "schedule": lambda n: 1 - n / 40,
        "optimizer": toys.sgd,
    },
    "by hand": {"loss": by_hand},
    "flattened and repeated": {"loss": flattened_and_repeated, "microbatches": 3},
}


@pytest.mark.parametrize("style", STYLES)
def test_a_score_is_what_a_little_more_of_the_example_does(tmp_path, style):
    """A linear model's curvature is all Gauss-Newton's, so here the scores are derivatives."""
    options = {"model": lambda: nn.Sequential(nn.Linear(4, 3)), "steps": 36} | STYLES[style]
    data = toys.points(COUNT) | {"weight": np.ones(COUNT, "float32")}
    scores = np.array(debug.why(trained(tmp_path / "run", data, **options), ASKED).all_scores)

    def weighted(model, batch):
        losses = functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        return glassrun.Mean((losses * batch["weight"]).sum(), batch["weight"].sum())

    nudge, ends = 0.02 * np.sign(scores).astype("float32"), []
    for sign in (1, -1):
        nudged = data | {"weight": 1 + sign * nudge}
        ends.append(loss_of(trained(tmp_path / str(sign), nudged, **options | {"loss": weighted})))
    is_smoothed = "SGD" not in options.get("optimizer", troubled.adam())(net()).__repr__()
    assert (ends[0] - ends[1]) / 2 == pytest.approx(scores @ nudge, 0.12 if is_smoothed else 0.02)


def test_checkpoints_along_the_way_change_no_score(tmp_path, monkeypatch):
    trainer = trained(tmp_path, model=toys.noisy_net, steps=40)
    whole = debug.why(trainer, ASKED)
    monkeypatch.setattr(reversal, "MOST_BYTES_IN_MEMORY", 60_000)
    monkeypatch.setattr(reversal, "_MOST_MARKS", 3)
    held, take_back = [], reversal.Reversal._take_back
    monkeypatch.setattr(
        reversal.Reversal,
        "_take_back",
        lambda *given: held.append(len(given[1])) or take_back(*given),
    )
    assert debug.why(trainer, ASKED).all_scores == whole.all_scores
    assert max(held) == 3 and sum(held) == 40


def two_passes(update):
    update.backward()
    update.backward()
    update.apply()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(built(torch.optim.RMSprop, lr=0.02), "RMSprop"), ({"update": two_passes}, "update rule")],
)
def test_an_update_that_cannot_be_differentiated_gets_the_cheaper_score(tmp_path, options, cause):
    found = debug.why(trained(tmp_path, **options), ASKED, top=5)
    assert found.method == "gradient products" and cause in found.notes[0]
    assert sorted(found.examples) == COPIES and found.loss_without < found.loss / 5


def test_only_the_last_steps_are_covered_when_asked_or_after_a_thaw(tmp_path):
    def frozen():
        (model := net())[0].requires_grad_(False)
        return model

    def thaw(step):
        step.model.requires_grad_(True)

    trainer = trained(tmp_path, model=frozen, steps=50, hooks={"thaw": glassrun.every(30, thaw)})
    assert debug.why(trainer, ASKED).steps == [31, 50]
    found = debug.why(trainer, ASKED, steps=2, top=1000)
    assert found.steps == [49, 50] and "only steps 49 to 50, in which 50 examples" in found.notes[0]
    assert len(found.examples) == np.count_nonzero(found.all_scores) == 50


def test_what_cannot_be_asked_is_refused_with_the_reason(tmp_path):
    trainer = trained(tmp_path / "a", steps=3)
    with pytest.raises(GlassrunError, match="no held-out data"):
        debug.why(trainer, 0)
    with pytest.raises(GlassrunError, match="cannot take this batch"):
        debug.why(trainer, {"x": ASKED["x"]})
    trainer.hooks = {"eval": toys.evaluator()}
    with pytest.raises(GlassrunError, match=r"no example 37\. They run from 0 to 36"):
        debug.why(trainer, 37)
    batches = [{k: torch.tensor(v) for k, v in toys.points(8).items()}] * 3
    (unnumbered := toys.trainer(tmp_path / "b", data=batches, steps=3, check=False)).run()
    with pytest.raises(GlassrunError, match="have no numbers"):
        debug.why(unnumbered, ASKED)


@pytest.mark.parametrize("share", [0, 1])
def test_a_tables_rows_are_named_by_line_whichever_part_learnt_them(tmp_path, cli, share):
    data, names = planted(), ["no", "yes", "maybe"]
    lines = [
        f"K{n},{','.join(map(str, x))},{names[y]}"
        for n, (x, y) in enumerate(zip(*data.values(), strict=True))
    ]
    (tmp_path / "a.csv").write_text("\n".join(["id,a,b,c,d,label", *lines]))
    (tmp_path / "b.csv").write_text("id,a,b,c,d,label\nQ,2,2,-2.5,2.5,yes\nR,-2,-2,0,0,no")
    problem = glassrun.TableProblem(
        source=tmp_path / "a.csv", eval_source=tmp_path / "b.csv", ignore=("id",)
    )
    glassrun.datagen(problem, tmp_path)
    hparams = {
        "linear_share": share,
        "linear_penalty": 1e-3,
        "members": 2,
        "batch_size": 50,
        "learning_rate": 0.02,
    }
    names = {"problem": "table", "model": "table_net", "data_dir": tmp_path, "check": False}
    run = glassrun.train(run_dir=tmp_path / "run", hparams=hparams, train_steps=60, **names)
    words = shlex.split(f"why --run-dir {run.path} --example 0 --top 5")
    done = cli(*words, "--json")
    found = json.loads(done.stdout)
    assert "times their training" in done.stderr and sorted(found["examples"]) == COPIES
    assert found["loss_without"] < found["loss"] / 5
    if share:
        assert "a.csv, line 79\n  id: K77 |" in cli(*words).stdout
