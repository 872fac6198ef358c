import json
import re
import runpy
from pathlib import Path

import pytest

from glassrun.summary import read_scalars

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_hand_written_loop_finds_the_line(capsys):
    runpy.run_path(str(ROOT / "examples/linear_regression.py"))
    assert capsys.readouterr().out == "weights: [2.0, -3.0, 0.5]\nbias: 1.0\n"


def test_the_autoencoder_finds_the_plane(capsys):
    runpy.run_path(str(ROOT / "examples/autoencoder.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_the_gan_covers_the_ring(capsys):
    runpy.run_path(str(ROOT / "examples/gan.py"))
    distance, emptiest = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert distance < 0.2 and emptiest > 0.05


def test_the_diffusion_models_samples_lie_on_the_ring(capsys):
    runpy.run_path(str(ROOT / "examples/diffusion.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 0.1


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


def test_a_hugging_face_model_is_fine_tuned_and_probed(tmp_path, monkeypatch, capsys):
    import tokenizers
    import transformers

    words = ["the", "cat", "sat", "down"]
    cutter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    cutter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=cutter).save_pretrained("tiny")
    shape = {"n_layer": 1, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, **shape)).save_pretrained(
        "tiny"
    )
    Path("story.txt").write_text("the cat sat down\n" * 320)
    monkeypatch.setattr("sys.argv", ["", "story.txt", "--model=tiny", "--learning-rate=0.02"])
    runpy.run_path(str(ROOT / "examples/fine_tune_hugging_face.py"))
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert before > 3 and after < 1.5 and "gave [2, 64, 16]" in printed
    curve = read_scalars("runs/fine_tune")["train"]["probes/transformer.h.0.mlp/std"]
    assert curve.steps.tolist() == [10, 20, 30, 40]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", sorted(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(python_blocks(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def test_every_link_between_pages_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []
