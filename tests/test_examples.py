import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_hand_written_loop_finds_the_line(capsys):
    runpy.run_path(ROOT / "examples/linear_regression.py")
    assert capsys.readouterr().out == "weights: [2.0, -3.0, 0.5]\nbias: 1.0\n"


def test_the_autoencoder_finds_the_plane(capsys):
    runpy.run_path(ROOT / "examples/autoencoder.py")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_a_problem_and_model_in_one_file_train_from_the_command_line(cli):
    own = ("--import", ROOT / "examples/spirals.py")
    cli("datagen", *own, "--problem=spirals", "--arms", 3, "--data-dir=data")
    cli(
        "train",
        *own,
        "--problem=spirals",
        "--hparams-set=sine_net_small",
        "--data-dir=data",
        "--run-dir=run",
    )
    results = json.loads(cli("eval", *own, "--run-dir=run", "--json").stdout)
    assert results["accuracy"] > 0.98 and results["recall/2"] > 0.95


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", sorted(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)), encoding="utf-8")
    runpy.run_path(script, run_name="__main__")


def test_every_link_between_pages_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []
