"""Every shipped model, and every command that takes a device."""

import importlib.util
import json
import random

import numpy as np
import pytest
import tiny_stories
import toys

from glassrun import Run, datagen
from glassrun._cli.main import main
from glassrun._experiments.assembly import trainer_by_name
from glassrun._serving.serve.answers import answers_of
from glassrun._serving.sources import task_of
from glassrun._util.names import find

_TEXT = "hidden_size=16,batch_size=64,max_length=16"
_ATTENTION = f"{_TEXT},num_hidden_layers=1,filter_size=16,num_heads=2"
_DNC = "hidden_size=8,slots=4,width=4,batch_size=4,compile_cell=false"
_TRANSLATION = "algorithmic_reverse"
# A problem, a model or its hparams set, and what makes it small.
RECIPES = {
    "linear": ("linear", "linear", "optimizer=sgd"),
    "mlp": ("table", "mlp", "hidden_sizes=[8],dropout=0.1,ema=0.9"),
    "autoencoder": ("table", "autoencoder", "hidden_sizes=[8]"),
    "convnet": ("arrays", "convnet_94", "widths=[8],batch_size=8"),
    "classic": ("arrays", "convnet_classic", "widths=[2],batch_size=8"),
    "attention_lm": ("text", "attention_lm_quick", _ATTENTION),
    "lstm_lm": ("text", "lstm_lm_base", f"{_TEXT},dropout=0,max_length=4"),
    "transformer": (_TRANSLATION, "transformer_quick", _ATTENTION),
    "table_net": ("table", "table_net", "batch_size=16"),
    "pretrained": (
        "reviews/table",
        "pretrained",
        "pretrained={data}/bert,tuning=lora,head_steps=1",
    ),
    "pretrained_lm": ("story/text", "pretrained_lm", "tuning=lora,max_length=8,batch_size=16"),
    "pretrained_chat": ("colours/chats", "pretrained_chat", "batch_size=4"),
    "dnc": ("copy", "dnc_associative_recall", _DNC),
    "stories": ("babi", "dnc_babi", f"{_DNC},batch_size=40"),
}


def command(*arguments):
    try:
        main([str(one) for one in arguments])
    except SystemExit as stop:
        assert not stop.code


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng, words = tmp_path_factory.mktemp("data"), np.random.default_rng(0), random.Random(0)
    images = rng.integers(0, 256, (40, 8, 8, 3), dtype="uint8")
    np.savez(folder / "images.npz", x=images, y=np.arange(40) % 2)
    rows = [f"{1e9 + n / 7},{['Oslo', 'Rome'][n % 2]},{['yes', 'no'][n % 2]}" for n in range(60)]
    (folder / "table.csv").write_text("\n".join(["time,town,label", *rows]))
    lines = (" ".join(words.choices(["the", "cat", "sees", "a"], k=3)) for _ in range(60))
    (folder / "text.txt").write_text("\n".join(lines))
    problems = {
        "babi": ["--source", tiny_stories.write(folder / "stories"), "--tasks", "1,19"],
        "linear": [],
        "table": ["--source", folder / "table.csv"],
        "arrays": ["--source", folder / "images.npz"],
        "text": ["--source", folder / "text.txt", "--vocabulary", "words"],
        _TRANSLATION: ["--train-examples", 100, "--max-length", 3],
        "copy": ["--train-examples", 16, "--eval-examples", 4, "--max-length", 1],
    }
    if not all(map(importlib.util.find_spec, ("pyarrow",))):
        del problems["table"]
    for problem, flags in problems.items():
        command("datagen", "--problem", problem, "--data-dir", folder, *flags)
    if "table" in problems and all(map(importlib.util.find_spec, ("transformers", "peft"))):
        _with_tiny_models(folder)
    return folder


def _with_tiny_models(folder):
    import tiny_chats
    import tiny_models

    tiny_models.text_encoder(folder / "bert")
    datagen(
        "table", folder / "reviews", source=tiny_models.reviews(folder / "r.csv"), text="review"
    )
    vocabulary = str(tiny_models.language_model(folder / "gpt"))
    datagen("text", folder / "story", source=folder / "text.txt", vocabulary=vocabulary)
    llama = str(tiny_models.of_family(folder / "llama", "llama"))
    chats = tiny_chats.colours(folder / "colours.jsonl")
    datagen("chats", folder / "colours", source=chats, pretrained=llama)


def trainer(name, run_dir, data, **options):
    problem, model, hparams = RECIPES[name]
    if not (data / problem).exists():
        pytest.skip("needs the extras for tables or pretrained models")
    hparams, place = hparams.format(data=data), data / problem
    choice = {"hparams_set" if model not in RECIPES else "model": model}
    return trainer_by_name(
        run_dir, problem=place.name, hparams=hparams, data_dir=place.parent, **choice, **options
    )


@pytest.fixture(scope="module")
def run_of(tmp_path_factory, data, device):
    """Trained for four steps, with everything that watches a run."""
    folder = tmp_path_factory.mktemp("runs")

    def train(name):
        if not (folder / name).exists():
            watching = {"eval_every": 4, "eval_steps": 1, "histograms_every": 4}
            options = {"device": device, "deterministic": True, "train_steps": 4, **watching}
            trainer(name, folder / name, data, **options).run()
        return folder / name

    return train


def test_no_shipped_model_is_left_out(cli):
    listed = {line.split()[0] for line in cli("list", "models").stdout.splitlines()[1:]}
    shipped = {
        one for one in listed if find("model", one).recipe_class.__module__.startswith("glassrun.")
    }
    assert {"mlp", "dnc"} <= shipped <= RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_waits_once(tmp_path, data, device, waits_in, name):
    options = {"device": device, "train_steps": 9, "eval_every": 0, "log_every": 2}
    waits = waits_in(trainer(name, tmp_path, data, **options), 2)
    # transformers looks at the mask, or the positions, to choose its attention kernel.
    allowed = {"pretrained": (2, 4), "pretrained_lm": (2, 4), "pretrained_chat": range(2, 17)}
    assert len(waits) in allowed.get(name, (2,)), waits


@pytest.mark.parametrize("name", RECIPES)
def test_a_resume_is_bit_identical(tmp_path, data, device, run_of, cli, name):
    options = {"device": device, "deterministic": True, "train_steps": 4, "eval_every": 0}
    steps = trainer(name, tmp_path, data, **options).iterate()
    assert [next(steps).number, next(steps).number] == [1, 2]
    steps.close()
    cli("train", "--run-dir", tmp_path, "--device", device)
    toys.assert_identical(toys.weights(tmp_path), toys.weights(run_of(name)))


@pytest.mark.parametrize("name", RECIPES)
def test_eval_gives_the_cpus_loss_and_probe_shows_tensors(device, run_of, cli, name):
    flags = ["--run-dir", run_of(name), "--device"]
    if name != "transformer":  # Its evaluation decodes the whole split. `score` stands in for it.
        here, there = (json.loads(cli("eval", "--json", *flags, d).stdout) for d in ("cpu", device))
        assert there["loss"] == pytest.approx(here["loss"], rel=0.01)
    assert "mean" in cli("probe", "*", *flags, device).stdout


@pytest.mark.parametrize(("name", "source"), [("mlp", "table.csv"), ("convnet", "images.npz")])
def test_predict_answers_every_row(data, device, run_of, cli, name, source):
    flags = ["--run-dir", run_of(name), "--input", data / source, "--device"]
    here, there = (cli("predict", *flags, one).stdout.splitlines() for one in ("cpu", device))
    assert len(there) == len(here) > 40
    assert there[0] == here[0]


@pytest.mark.parametrize("name", ["attention_lm", "lstm_lm", "transformer"])
def test_score_gives_the_cpus_answer_and_decode_runs(tmp_path, device, run_of, cli, name):
    lines = ["1 2\t2 1", "3\t3"] if name == "transformer" else ["the cat", "a"]
    (tmp_path / "scored").write_text("\n".join(lines))
    (tmp_path / "prompts").write_text("\n".join(line.split("\t")[0] for line in lines))
    run = ["--run-dir", run_of(name)]
    here, there = (
        cli("score", *run, "--input", tmp_path / "scored", "--json", "--device", one).stdout
        for one in ("cpu", device)
    )
    for ours, theirs in zip(there.splitlines(), here.splitlines(), strict=True):
        assert json.loads(ours)["perplexity"] == pytest.approx(
            json.loads(theirs)["perplexity"], rel=0.01
        )
    for search in ("--beam-size=1", "--beam-size=2", "--top-k=3"):
        flags = ["--input", tmp_path / "prompts", "--max-new-tokens=3", "--device", device, search]
        assert len(cli("decode", *run, *flags).stdout.splitlines()) == 2


@pytest.mark.parametrize("name", ["mlp", "attention_lm"])
def test_the_debugging_commands_run(tmp_path, device, run_of, cli, name):
    run = ["--run-dir", run_of(name), "--device", device]
    checked = json.loads(cli("check", *run, "--json", "--waive=target-leak").stdout)
    assert [why for why in checked["not_run"].values() if "raised" in why] == []
    assert "calm" in cli("explain", *run).stdout
    assert cli("suspects", *run).stdout and cli("probe", "*", *run, "--step=2").stdout
    cli("fork", *run, "--step=2", "--output", tmp_path / "fork")
    toys.assert_identical(toys.weights(tmp_path / "fork"), toys.weights(run_of(name)))
    assert cli("diff", run_of(name), tmp_path / "fork", "--device", device).stdout
    if importlib.util.find_spec("uplot"):
        cli("report", *run, "--output", tmp_path / "report.html")


def test_fit_learns_a_table(tmp_path, data, device, cli):
    pytest.importorskip("pyarrow")
    rows = [f"{n % 7},{n % 11},{['no', 'yes'][n % 7 > 3]}" for n in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,label", *rows]))
    flags = ["--run-dir", tmp_path / "run", "--device", device]
    cli("fit", tmp_path / "t.csv", "--label=label", "--hparams=train_steps=20", *flags)
    assert json.loads(cli("eval", "--json", *flags).stdout)["auc"] > 0.8


def test_tune_runs_its_trials(tmp_path, data, device, cli):
    pytest.importorskip("optuna")
    names = ["--problem=linear", "--model=linear", "--data-dir", data, "--sweep-dir", tmp_path]
    search = ["--range=learning_rate=0.01..0.1", "--trials=1", "--train-steps=2"]
    cli("tune", *names, *search, "--device", device)
    assert list(tmp_path.rglob("model.safetensors"))


def test_the_server_gives_the_cpus_answers(device, run_of):
    run, rows = Run(run_of("mlp")), [{"time": 1e9, "town": "Rome"}]
    here, there = (answers_of(run.load().to(d), task_of(run), 1)(rows) for d in ("cpu", device))
    assert there[0].pop("probability") == pytest.approx(here[0].pop("probability"), rel=1e-3)
    assert there == here
