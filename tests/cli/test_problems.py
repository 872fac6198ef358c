"""Several problems in one run."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
import troubled
from torch import nn

import glassrun
from glassrun import Classification, Feature, GlassrunError, Run, Vocabulary, debug
from glassrun._data.readers.feeds import feed_for
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE
from glassrun.debug._examples import Viewer
from glassrun.debug._replay import replaying
from glassrun.summary import read_scalars

COPY, REVERSE, SORT = (f"algorithmic_{name}" for name in ("copy", "reverse", "sort"))
SMALL = {"hidden_size": 32, "filter_size": 64, "num_hidden_layers": 1, "num_heads": 2}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    glassrun.datagen(f"{COPY}-{REVERSE}-{SORT}", folder, max_length=4, train_examples=1200)
    return folder


def options(data, steps, **more):
    hparams = {**SMALL, "batch_size": 400, "dropout": 0, "embedding_dropout": 0}
    hparams |= {
        "learning_rate": 0.01,
        "warmup_steps": 10,
        "train_steps": steps,
        "schedule": "linear",
    }
    return {"data_dir": data, "hparams_set": "transformer_tiny", "hparams": hparams, **more}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    more = options(data, 500, eval_every=500, monitor=f"{REVERSE}/exact_match")
    # These learn both problems whatever the seed, and so whatever the processor's rounding.
    more["hparams"] |= {"optimizer": "muon", "learning_rate": 0.003, "num_heads": 4}
    return glassrun.train(run_dir=tmp_path_factory.mktemp("run"), problem=[COPY, REVERSE], **more)


def test_each_problem_is_evaluated_by_itself(run, cli):
    results = json.loads(cli("eval", "--run-dir", run.path, "--json").stdout)
    alone = json.loads(cli("eval", "--run-dir", run.path, "--json", "--problem", REVERSE).stdout)
    assert alone.pop("step") == 500
    assert alone == {name: results[f"{REVERSE}/{name}"] for name in alone}
    assert results["examples"] == 60 and alone["examples"] == 30
    assert results["loss"] == pytest.approx((results[f"{COPY}/loss"] + alone["loss"]) / 2)
    assert min(results[f"{name}/exact_match"] for name in (COPY, REVERSE)) > 0.7
    assert f"\n  {COPY}: loss " in cli("eval", "--run-dir", run.path).stdout
    curves = read_scalars(run.path)
    assert curves["eval"][f"{REVERSE}/loss"].values[-1] == pytest.approx(alone["loss"], rel=1e-4)
    assert f"mixture_epoch/{COPY}" in curves["train"] and run.checkpoint("best").is_dir()
    compared = cli("compare", run.path).stdout
    assert f"{COPY}/loss" in compared and "mixture_" not in compared


def test_decode_score_and_export_are_told_which_problem_is_meant(run, cli):
    Path("in.txt").write_text("3 1 4\n")
    Path("pair.txt").write_text("3 1 4\t4 1 3\n")
    decode = ("decode", "--run-dir", run.path, "--input", "in.txt")
    assert cli(*decode, "--problem", COPY).stdout == "3 1 4\n"
    assert cli(*decode, f"--problems={REVERSE}").stdout == "4 1 3\n"
    assert f"Say which is meant: --problem {COPY}" in cli(*decode, status=1).stderr
    assert "Unknown problem of this run" in cli(*decode, "--problem", SORT, status=1).stderr
    score = ("score", "--run-dir", run.path, "--input", "pair.txt", "--problem")
    wrong, right = (float(cli(*score, name).stdout.split()[0]) for name in (COPY, REVERSE))
    assert right > wrong + 2
    cli("export", "--run-dir", run.path, "--output", "model.safetensors", "--problem", REVERSE)
    assert b'start_id\\": 2' in Path("model.safetensors").read_bytes()
    for step in ((), ("--step", 1)):
        probe = ("probe", "--run-dir", run.path, "--text", "3 1 4", *step)
        assert "Say which" in cli(*probe, status=1).stderr
        cli(*probe, "--problem", REVERSE)

    vocabulary = Vocabulary.load(run.path)
    (best,), *_ = glassrun.decode(Run(run.path, problem=REVERSE).load(), vocabulary, ["3 1 4"])
    assert best.text == "4 1 3"
    with pytest.raises(GlassrunError, match=r"Run\(run_dir, problem="):
        next(glassrun.decode(run.load(), vocabulary, ["3 1 4"]))


def test_ctranslate2_starts_from_the_chosen_problem(run, cli, monkeypatch):
    pytest.importorskip("ctranslate2")
    monkeypatch.delattr("glassrun._tasks.decoding.search.Group.step")
    Path("in.txt").write_text("3 1 4\n")
    decode = ("decode", "--run-dir", run.path, "--input=in.txt", "--decode-hparams=precision=int8")
    assert [cli(*decode, "--problem", one).stdout for one in (COPY, REVERSE)] == [
        "3 1 4\n",
        "4 1 3\n",
    ]
    cli(
        "export",
        "--run-dir",
        run.path,
        "--output=ct2",
        "--format=ctranslate2",
        "--problem",
        REVERSE,
    )
    assert json.loads(Path("ct2/config.json").read_text())["decoder_start_token"] == "<unk>"


def test_eval_hands_each_problem_to_ctranslate2_in_turn(run, cli, monkeypatch):
    pytest.importorskip("ctranslate2")
    monkeypatch.delattr("glassrun._tasks.decoding.search.Group.step")
    results = json.loads(cli("eval", "--run-dir", run.path, "--json", "--precision=float32").stdout)
    assert min(results[f"{name}/exact_match"] for name in (COPY, REVERSE)) > 0.7


@pytest.mark.parametrize("vocabulary", ["words", "own.tokens"])
def test_datagen_says_which_problem_is_at_fault(cli, vocabulary):
    Path("web.txt").write_text("the cat\n" * 40)
    Path("code.txt").touch()
    Path("own.tokens").write_text("<pad>\n<EOS>\nthe\ncat\n")
    datagen = ("datagen", "--data-dir=data", "--problem=web=text,code=text", "--source=web=web.txt")
    said = cli(*datagen, "--source=code=code.txt", "--vocabulary", vocabulary, status=1).stderr
    assert "The problem 'code': --source holds 0" in said


def test_the_check_raises_no_false_alarm_and_the_report_names_all(run, cli):
    assert debug.check(run).findings == []
    cli("report", "--run-dir", run.path, "--output", "report.html", "--quick")
    assert f"transformer on {COPY}, {REVERSE}" in Path("report.html").read_text(encoding="utf-8")


def test_problems_join_and_weights_change_at_a_resume(data, cli):
    glassrun.train(run_dir="run", problem=COPY, **options(data, 4, eval_every=0, log_every=4))
    resume = ("train", "--run-dir", "run", "--train-steps")
    cli(*resume, 8, f"--problems={COPY}-{REVERSE}", "--weights", "0,1")
    cli(*resume, 12)
    all_three = ("--problem", f"{COPY},{REVERSE},{SORT}")
    assert "2 weights for the 3 problems" in cli(*resume, 16, *all_three, status=1).stderr
    cli(*resume, 16, *all_three, "--weights", f"{SORT}=1,{COPY}=0,{REVERSE}=0")
    assert "Changed mixture.weights" in cli(*resume, 40, "--mixture-temperature", 2).stderr
    shares = read_scalars("run")["train"][f"mixture_share/{REVERSE}"].values
    assert shares[:3].tolist() == [1, 1, 0] and shares[3:].mean() == pytest.approx(1 / 3, abs=0.1)
    moments = [debug.rewind(Run("run"), step) for step in (3, 10, 14)]
    assert [(one.exact, one.notes, *set(one.sources)) for one in moments] == [
        (True, [], name) for name in (COPY, REVERSE, SORT)
    ]
    for fewer in (COPY, f"{COPY},{SORT},{REVERSE}"):
        assert "has read the sources" in cli(*resume, 50, "--problem", fewer, status=1).stderr
    child = debug.fork(Run("run"), "child", step=30).run()
    toys.assert_identical(toys.weights(child.path), toys.weights("run"))


def test_tune_weighs_the_problems_and_keeps_to_those_weights(cli):
    glassrun.datagen([Signs(name="plain"), Signs(name="flipped")], "data")
    flags = ("--problem=plain,flipped", "--model=linear", "--data-dir=data", "--train-steps=1")
    tune = ("tune", "--sweep-dir=sweep", "--trials=1")
    said = cli(*tune, *flags, "--range=learning_rate=0.01..0.1", "--weights=0,1")
    assert "--weights 0,1" in said.stdout and cli(*tune).stdout == said.stdout
    assert set(debug.rewind(Run("sweep/trial-0000"), 1).sources) == {"flipped"}
    assert "weights: 0,1 -> 1,1" in cli(*tune, "--weights=1,1", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((f"{COPY},{SORT}", "--weights", "1,-2"), f"weight of the source '{SORT}' cannot be '-2'"),
        ((f"{COPY},{SORT}", "--weights", f"{COPY}=1,sort=2"), "Unknown source in the weights"),
        ((f"{COPY},{COPY}",), "is named twice"),
        ((f"{COPY}-algorithmic_srot",), f"Did you mean '{SORT}'"),
        ((f"{COPY},algorithmic_addition",), "no finished data for the problem 'algorithmic_add"),
        ((COPY, "--weights", "1"), "--weights needs several problems"),
    ],
)
def test_bad_input_is_named_before_training(data, cli, flags, message):
    train = ("train", "--data-dir", data, "--run-dir", "run", "--model", "transformer")
    assert message in cli(*train, "--problem", *flags, status=1).stderr
    assert not Path("run").exists()


def test_datagen_builds_one_vocabulary_and_a_language_model_learns_both(cli):
    Path("web.txt").write_text("the cat sat down\n" * 300)
    Path("code.txt").write_text("def f ( x ) : return x\n" * 60)
    datagen = ("datagen", "--data-dir=data", "--vocabulary=words", "--problem")
    for name in ("web", "code"):
        cli(*datagen, f"{name}=text", "--source", f"{name}.txt")
    train = ("train", "--data-dir=data", "--run-dir=run", "--problem=web,code", "--model=lstm_lm")
    train += ("--hparams=hidden_size=16,max_length=8,batch_size=64,learning_rate=0.05",)
    assert "their vocabularies or other assets differ" in cli(*train, status=1).stderr

    both = (*datagen, "web=text,code=text", "--source", "web=web.txt", "--source=code=code.txt")
    assert "code/train: 57 examples" in cli(*both).stdout
    assert {"cat", "def"} < set(Vocabulary.load("data/code/assets").tokens)
    assert cli(*both).stderr.count("is up to date") == 2
    shutil.copytree("data/web", "web before")
    Path("code.txt").write_text("def f ( y ) : return y\n" * 60)
    cli(*both)
    assert "y" in Vocabulary.load("data/web/assets").tokens
    shutil.rmtree("data/web")  # As if a kill had come between the two.
    Path("web before").rename("data/web")
    assert "up to date" not in cli(*both).stderr

    said = cli(*train, "--weights=1,1", "--train-steps=80", "--eval-every=80").stderr
    assert "warning" not in said and "Checked the program. No" in said
    results = json.loads(cli("eval", "--run-dir=run", "--json").stdout)
    assert results["web/tokens"] == 75 and results["code/tokens"] == 27
    assert "Leave it out" in cli("eval", "--run-dir=run", "--precision=int8", status=1).stderr
    assert max(results["web/loss"], results["code/loss"]) < 0.7
    assert debug.rewind(Run("run"), 2).batch["problem"].sum() == 4
    Path("in.txt").write_text("def f\n")
    assert cli("decode", "--run-dir=run", "--input=in.txt").stdout.startswith("def f ( y )")
    trainer = Run("run").trainer()
    share = feed_for(trainer.data, 0, ALONE, CPU).batch(1)
    with replaying(trainer) as replay:
        shown = [Viewer(replay.program.setup).show(share, row, "") for row in (0, 1)]
    assert sorted(one.title.split()[-1] for one in shown) == ["(code)", "(web)"]
    assert all("a window from line" in one.place for one in shown)
    assert any("<EOS>" in one.fields["targets"] for one in shown)
    for one, targets in zip(shown, share.data["targets"][:2].tolist(), strict=True):
        tokens = " ".join(trainer.recipe._task.vocabulary.tokens[number] for number in targets)
        assert one.fields["targets"] == tokens.removeprefix("<EOS> ").removesuffix(" <EOS>")


@dataclass(kw_only=True)
class Signs(glassrun.Problem):
    """The two problems give opposite labels, and lie about different means."""

    name: str
    classes: tuple[str, ...] = ("no", "yes")
    features = {"x": Feature("float32", (2,)), "y": Feature("int64")}

    def prepare(self, assets):
        self.kind = Classification("x", "y", self.classes)

    def generate(self, split):
        flipped = self.name == "flipped"
        for x in np.random.default_rng(len(split)).normal(size=(200, 2)):
            yield {"x": x + np.array([0, flipped]), "y": int(x[0] > 0) ^ flipped}


class Heads(nn.Linear):
    def forward(self, x, problem):
        return super().forward(x).unflatten(1, (2, 2))[torch.arange(len(x)), problem]


@glassrun.register_model("a_head_for_each_problem")
class HeadsRecipe(glassrun.Recipe):
    def build(self):
        return Heads(2, 4)

    def extra_inputs(self, stored):
        return {"problem": stored["problem"]}


def test_a_classifier_may_ask_for_the_problem_and_predict_is_told_it(cli):
    odd = Signs(name="odd", classes=("cat", "dog"))
    glassrun.datagen([Signs(name="plain"), Signs(name="flipped"), odd], "data")
    common = {"data_dir": "data", "hparams": "learning_rate=0.1,train_steps=40", "eval_every": 40}
    with pytest.raises(GlassrunError, match="both 'plain' and 'odd': they differ in classes"):
        glassrun.train(run_dir="run", problem="plain,odd", model="mlp", **common)
    run = glassrun.train(
        run_dir="run", problem="plain,flipped", model="a_head_for_each_problem", **common
    )
    assert run.data.mean[1] == pytest.approx(0.5, abs=0.15) and sum(run.data.class_counts) == 400
    np.save("new.npy", np.array([[2, 0.5]], "float32"))
    predict = ("predict", "--run-dir=run", "--input=new.npy")
    assert ",yes," in cli(*predict, "--problem=plain").stdout
    assert ",no," in cli(*predict, "--problem=flipped").stdout
    assert "Say which is meant" in cli(*predict, status=1).stderr
    troubled.assert_relived(run, troubled.lived(run.trainer(hparams="train_steps=44")), [42])
    assert set(debug.suspects(run).sources) == {"plain", "flipped"}

    glassrun.train(run_dir="blind", problem="plain,flipped", model="mlp", **common)
    cli("predict", "--run-dir=blind", "--input=new.npy")
