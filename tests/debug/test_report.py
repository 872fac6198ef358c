import base64
import shutil
import zlib

import numpy as np
import pytest
import toys
import troubled

import glassrun
from glassrun._core.journal import ENTRY, read_journal
from glassrun._recipes.text.problems import Translate
from glassrun.debug._report.curves import packed_curves
from glassrun.debug._report.page import report_page


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    glassrun.datagen(troubled.MislabelledDigits(), folder / "data")
    names = {"problem": "mislabelled_digits", "model": "mlp", "data_dir": folder / "data"}
    hparams = {"hidden_sizes": [32], "schedule": "constant", "learning_rate": 0.01}
    run = glassrun.train(run_dir=folder / "run", hparams=hparams, train_steps=80, **names)
    glassrun.train(run_dir=run.path, hparams="learning_rate=1", train_steps=90)
    (folder / "report.html").write_text(report_page(run), "utf-8")
    return run, folder / "report.html"


def test_a_point_gives_its_figures_by_mouse_and_keyboard_offline(browser, spiky):
    page, troubles = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda sent: sent.url[:4] == "http" and troubles.append(sent))
    page.goto(spiky[1].as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert "spiked" in page.inner_text("#verdict h2")
    assert "learning_rate: 0.01 → 1.0" in page.inner_text("#curves")
    assert "--step 80" in page.inner_text("#spikes")
    page.locator(".u-over").first.click()
    step = int(page.input_value("#step"))
    page.locator("#charts").press("ArrowRight")
    assert 44 <= step <= 47 and page.inner_text("#rewind").endswith(f"--step {step + 1}")
    loss = read_journal(spiky[0].path)["loss"][step]
    assert float(page.inner_text("#loss")) == pytest.approx(loss, rel=1e-5)
    whole = page.locator("canvas").first.screenshot()
    page.locator("#charts").press("+")
    assert float(page.get_attribute("#charts", "data-max")) < 70
    assert page.locator("canvas").first.screenshot() != whole
    page.click("#log")
    assert "<img src=x onerror=alert(1)>" in page.inner_text(".matrix")
    assert page.locator("img[src=x]").count() == 0 and page.locator("#suspects img").count() > 15
    assert troubles == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_phone_in_light_and_dark(browser, spiky, scheme):
    page = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme=scheme)
    page.goto(spiky[1].as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    red = page.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")


def test_a_million_steps_are_all_there_in_under_5_mb():
    entries, rng = np.zeros(1_000_000, ENTRY), np.random.default_rng(0)
    entries["loss"], entries["gradient_norm"] = rng.lognormal(0, 0.5, (2, len(entries)))
    packed = packed_curves(entries)["packed"]
    planes = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8, 4 * len(entries))
    losses = planes.reshape(4, -1).T.copy().view("<f4")[:, 0]
    assert len(packed) < 4.2e6 and np.allclose(losses, entries["loss"], rtol=0.005)


def test_a_scripts_directory_alone_gives_curves_and_says_what_is_left_out(tmp_path, cli):
    toys.trainer(tmp_path / "run").run()
    cli("report", "--run-dir", tmp_path / "run", "--output", tmp_path / "page.html")
    assert "Give the command that script" in (tmp_path / "page.html").read_text("utf-8")


def test_a_text_run_has_sample_decodes(tmp_path):
    (lines := tmp_path / "lines").write_text("a <b> c\nc a\n<b> <b> a c\n" * 4)
    files = dict.fromkeys(("source", "target", "eval_source", "eval_target"), lines)
    glassrun.datagen(Translate(**files, vocabulary="words"), tmp_path)
    names = {"problem": "translate", "model": "transformer", "data_dir": tmp_path, "eval_every": 0}
    hparams = "hidden_size=16,filter_size=16,num_hidden_layers=1,num_heads=2,max_length=8"
    run = glassrun.train(run_dir=tmp_path / "run", hparams=hparams, train_steps=5, **names)
    report = report_page(run)
    assert "input:  a &lt;b&gt; c" in report and "The hardest examples" in report


def test_a_run_whose_data_is_gone_still_has_its_curves(tmp_path, cli):
    glassrun.datagen(troubled.Digits(), tmp_path / "data")
    names = {"problem": "digits", "model": "linear", "data_dir": tmp_path / "data"}
    run = glassrun.train(run_dir=tmp_path / "run", train_steps=3, eval_every=0, **names)
    shutil.rmtree(tmp_path / "data")
    cli("report", "--run-dir", run.path, "--output", tmp_path / "page.html")
    assert "Left out: all that takes running" in (tmp_path / "page.html").read_text("utf-8")
    for own in ("journal.bin", "history.json", "earlier/00000000/state.json"):
        refused = cli("report", "--run-dir", run.path, "--output", run.path / own, status=1)
        assert "Write it elsewhere" in refused.stderr
