import itertools
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from released import surface

from glassrun.summary import read_scalars

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_hand_written_loop_finds_the_line(capsys):
    runpy.run_path(str(ROOT / "examples/linear_regression.py"))
    assert capsys.readouterr().out == "weights: [2.0, -3.0, 0.5]\nbias: 1.0\n"


def test_the_readme_opens_with_a_true_transcript(spawn):
    shutil.copy(ROOT / "src/glassrun/_cli/demo_script.py", "train.py")
    opening = (ROOT / "README.md").read_text("utf-8").partition("\n## ")[0]
    examples = re.findall(r"^    (glassrun .*)\n\n```text\n((?s:.*?))```", opening, re.M)
    assert len(examples) == 3
    for command, shown in examples:
        printed = "".join(spawn("-m", *shlex.split(command)).communicate())
        # Another processor rounds otherwise, and takes its snapshots at other steps.
        printed, shown = (
            re.sub(r"\d+\.\d+|after step \d+", "#", text) for text in (printed, shown)
        )
        assert all(line in printed for line in shown.splitlines() if line != "..."), printed


def test_the_autoencoder_finds_the_plane(capsys):
    runpy.run_path(str(ROOT / "examples/autoencoder.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


@pytest.mark.slow
def test_the_gan_covers_the_ring(capsys):
    runpy.run_path(str(ROOT / "examples/gan.py"))
    distance, emptiest = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert distance < 0.2 and emptiest > 0.05


@pytest.mark.slow
def test_the_diffusion_models_samples_lie_on_the_ring(capsys):
    runpy.run_path(str(ROOT / "examples/diffusion.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 0.1


def test_the_planted_bug_and_the_spoiled_picture_are_both_found(capsys):
    runpy.run_path(str(ROOT / "examples/find_two_faults.py"))
    said = capsys.readouterr().out
    assert "Softmax is applied twice" in said and "--skip-examples 1000 " in said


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


PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks_of(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands_in(text):
    lines = re.findall(r"^ *(glassrun .*)", text.replace("\\\n", " "), re.M)
    return [shlex.split(line, comments=True)[1:] for line in lines]


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_the_python_and_shell_blocks_of_a_page_run_in_order(page, tmp_path, cli):
    """As one script, so that classes have a source file and later blocks see earlier names."""
    parts = []
    for language, code in blocks_of(page):
        if language == "sh":
            commands = commands_in(code)
            assert len(commands) == len(code.replace("\\\n", " ").splitlines()), code
            code = "".join(f"shell(*{words!r})\n" for words in commands)
        parts.append(code)
    (script := tmp_path / "page.py").write_text("\n".join(parts), encoding="utf-8")
    runpy.run_path(str(script), {"shell": cli}, run_name="__main__")


def test_commands_that_are_too_slow_to_run_or_need_your_files_have_real_flags():
    known = surface.command_line()
    of_problems = {
        f"--{name.replace('_', '-')}" for k, v in known.items() if "problem " in k for name in v
    }
    unknown = []
    for page in PAGES:
        indented = re.findall(r"^    .*\n", page.read_text(encoding="utf-8"), re.M)
        for words in commands_in("".join(indented)):
            name = "glassrun " + " ".join(words[: 2 if words[0] == "records" else 1])
            flags = {
                *known[name],
                "--help",
                *(of_problems if words[0] in ("datagen", "fit") else ()),
            }
            own = itertools.takewhile(lambda word: ".py" not in word, words)
            used = re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(own))
            unknown += [(page.name, flag) for flag in used if flag.replace("_", "-") not in flags]
    assert unknown == []


def test_no_example_has_a_prompt_that_would_be_pasted_with_it():
    prompt = re.compile(r"^ *(\$|>>>) ", re.M)
    assert [page.name for page in PAGES if prompt.search(page.read_text("utf-8"))] == []


def test_every_link_between_pages_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_the_path_of_one_step_is_as_short_as_the_architecture_says():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    files = re.findall(r"^\| `(_[\w/]+\.py)` \|", page, re.MULTILINE)
    lines = [(ROOT / "src/glassrun" / name).read_bytes().count(b"\n") for name in files]
    assert len(files) == 6 and sum(lines) < 1100
