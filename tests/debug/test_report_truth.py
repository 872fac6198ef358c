"""The report describes the model that the user gets, as a browser shows it."""

import io
import json
import re
import shlex

import numpy as np
import pytest
import torch
import toys
import troubled
from PIL import Image
from torch import nn
from torch.nn import functional

import glassrun
from glassrun._core.journal import ENTRY
from glassrun._core.spikes import blips_among, find_spikes
from glassrun.debug._report.page import report_page

LONG = "Complaint about the delivery of a parcel that was "
CLASSES = [f"{LONG}late", f"{LONG}damaged", "שלום עולם"]


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(run, quick=False, **how):
        (path := tmp_path / "page.html").write_text(report_page(run, quick=quick), "utf-8")
        (page := browser.new_page(**how)).goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    return open_page


def tiles(page):
    names, values = (page.locator(f"#verdict {k}").all_inner_texts() for k in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def table(folder, label, count=600):
    rng = np.random.default_rng(0)
    rows = [(f"T{n}", *rng.normal(size=2).round(3), 1234567.25 + n % 7) for n in range(count)]
    lines = (",".join(map(str, (*row, label(row[1], rng)))) for row in rows)
    (folder / "t.csv").write_text("\n".join(["id,x,z,cost,label", *lines]), "utf-8")
    return folder / "t.csv"


def noisy_class(x, rng):
    return CLASSES[np.digitize(x + rng.normal(0, 0.5), [-0.5, 0.5])]


@pytest.mark.filterwarnings("ignore::glassrun.GlassrunWarning")
def test_after_fit_it_scores_the_best_weights_and_leads_back_to_the_file(tmp_path, opened, cli):
    source, hparams = table(tmp_path, noisy_class), {"ema": None, "linear_share": 0, "members": 2}
    how = {"hparams": hparams | {"learning_rate": 0.05, "train_steps": 150}}
    run = glassrun.fit(source, run_dir=tmp_path / "run", **how)
    best, last = (
        json.loads(cli("eval", "--run-dir", run.path, "--json", "--checkpoint", one).stdout)
        for one in ("best", "latest")
    )
    page, right = opened(run), round(best["accuracy"] * best["examples"])
    assert best["accuracy"] != last["accuracy"]
    assert tiles(page)["held-out accuracy"] == f"{best['accuracy']:.4g}"
    assert f"step {best['step']}, {right} of {best['examples']} held-out" in page.inner_text(
        "#results"
    )
    assert sum(map(int, page.locator(".matrix .right").all_inner_texts())) == right

    lines = source.read_text("utf-8").splitlines()
    cards = page.locator("#worst li, #suspects li").all_inner_texts()
    for card in cards:
        name, x, _, cost, label = lines[int(re.search(r"t\.csv, line (\d+)", card)[1]) - 1].split(
            ","
        )
        assert all(one in card for one in (f"id: {name}", f"x: {x}", f"cost: {cost}", label))
    assert len(cards) > 20

    for header in page.locator(".matrix th[scope=row]").all():
        assert header.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert {"damaged 1", "late 2"} < {
        k.removeprefix(LONG) for k in page.locator(".matrix th").all_inner_texts()
    }
    remark = page.locator(".remark", has_text=re.compile(r"עולם \(")).first
    word, figure = remark.evaluate(
        """(remark) => [remark.querySelector("bdi:last-of-type"), remark.lastChild].map((node) => {
            const range = document.createRange();
            range.selectNodeContents(node);
            return [...range.getClientRects()].map((box) => [box.top, box.left]).at(-1);
        })"""
    )
    assert word < figure

    points = [
        [float(k) for k in re.findall(r"[\d.]+", one)]
        for one in page.locator("#calibration title").all_text_contents()
    ]
    assert np.mean(points, axis=0)[1] == pytest.approx(best["accuracy"], abs=0.01)
    command = shlex.split(page.inner_text("#worst .command"))
    assert page.inner_text("#worst li b") == f"Example {command[-1]}"


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize(
    "label", [lambda x, rng: "ab"[int(rng.random() < 0.3)], lambda x, rng: rng.normal()]
)
def test_a_model_at_chance_is_not_called_sound(tmp_path, opened, label, quick):
    glassrun.datagen("table", tmp_path, source=table(tmp_path, label), ignore=("id",))
    names = {"problem": "table", "model": "linear", "data_dir": tmp_path, "check": False}
    page = opened(glassrun.train(run_dir=tmp_path / "run", train_steps=40, **names), quick)
    assert "no better than always answering" in page.inner_text("#verdict.trouble h2")
    assert {"held-out R²", "held-out AUC"} & tiles(page).keys()


def test_a_held_out_loss_that_has_tripled_is_drawn_and_called_out(tmp_path, opened):
    def loss(model, batch):
        rise = glassrun.step_number() / 2 + 3
        return {"loss": toys.loss(model, batch) + rise, "a": 1.0, "b": 2.0, "c": 3.0, "bleu": 31.5}

    hooks = {"valid": glassrun.every(5, toys.evaluator(loss=loss))}
    (trainer := toys.trainer(tmp_path / "run", hooks=hooks, steps=40, optimizer=toys.sgd)).run()
    page = opened(trainer, quick=True)
    assert "its held-out loss has risen" in page.inner_text("#verdict.trouble h2")
    assert tiles(page)["held-out BLEU"] == "31.5"
    for _ in ("linear", "logarithmic"):
        pixels = np.asarray(Image.open(io.BytesIO(page.locator("canvas").first.screenshot())))
        columns = (pixels[..., :3] == (0x17, 0x79, 0x4B)).all(2).any(0)
        assert np.count_nonzero(np.diff(columns * 1, prepend=0) > 0) == 8
        page.click("#log")


def journal(losses):
    entries = np.zeros(len(losses), ENTRY)
    entries["step"], entries["loss"], entries["applied"] = np.arange(len(losses)) + 1, losses, 1
    return entries


@pytest.mark.parametrize("rows", [2, 8, 32])
def test_a_long_runs_noise_is_no_spike_and_a_real_one_is(rows):
    rng = np.random.default_rng(rows)
    # Most examples are easy, and a few are confidently wrong.
    losses = ((rng.random((50_000, rows)) < 0.05) * rng.exponential(3, (50_000, rows))).mean(1)
    losses[:50] += np.linspace(2, 0, 50)
    losses[30_000], losses[40_000:40_030] = 3 * losses.max(), losses.max()
    spikes = find_spikes(entries := journal(losses))
    real = [one.step for one in set(spikes) - set(blips_among(spikes, entries))]
    assert len(spikes) > 20 and sorted(real) == [30_001, 40_001]


def test_the_highest_spike_comes_first_with_a_fork_of_its_own_and_a_touch_zooms(
    tmp_path, opened, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = troubled.spoiled_points(spoiled=[700, 1300])
    data["x"][1300] *= 20
    trainer = troubled.trainer("run", data=glassrun.InputReader(data, batch_size=16, shuffle=False))
    trainer.run()
    page = opened(trainer, has_touch=True)
    assert [one.split()[1] for one in page.locator("#spikes h3").all_inner_texts()] == ["82", "44"]
    outputs = [
        re.search(r"run-fork[-\d]*", k)[0]
        for k in page.locator("#spikes .command").all_inner_texts()
    ]
    assert outputs == ["run-fork-82", "run-fork-44"]

    page.locator("#charts").scroll_into_view_if_needed()
    box, session = page.locator(".u-over").first.bounding_box(), page.context.new_cdp_session(page)
    for kind, shares in (
        ("touchStart", [0.25]),
        ("touchMove", [0.4]),
        ("touchMove", [0.5]),
        ("touchEnd", []),
    ):
        points = [{"x": box["x"] + one * box["width"], "y": box["y"] + 50} for one in shares]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_selector("#charts[data-max]")
    view = [float(page.get_attribute("#charts", f"data-{end}")) for end in ("min", "max")]
    assert view == pytest.approx([23, 45.5], abs=1)


def test_an_example_in_two_batches_is_blamed_once(tmp_path):
    data = troubled.spoiled_points(spoiled=[700])
    order = [*range(704), 700, *range(705, 1600)]
    rows = torch.utils.data.TensorDataset(*map(torch.tensor, data.values()))
    loader = torch.utils.data.DataLoader(rows, 16, sampler=order)
    trainer = troubled.trainer(
        tmp_path, data=loader, loss=glassrun.supervised(functional.cross_entropy)
    )
    trainer.run()
    said = str(glassrun.debug.explain(trainer))
    assert "batch of step 45 is bad" in said
    assert said.count("Example 700") == 1 and "Without one example" in said


def test_a_contrastive_run_gets_the_reason_in_place_of_a_confusion_matrix(tmp_path):
    def loss(model, batch):
        codes = model(batch["x"])
        return functional.cross_entropy(codes @ codes.T, torch.arange(len(codes)))

    hooks = {"eval": glassrun.every(5, toys.evaluator(loss=loss))}
    (trainer := toys.trainer(tmp_path, lambda: nn.Linear(4, 4), loss, hooks=hooks)).run()
    page = report_page(trainer)
    assert "Confusion" not in page and "Left out: the held-out results. The loss compares" in page
