"""Secrets are planted wherever a user can write text. Each holds the word in `HUSH`."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
import toys
from fsspec.implementations.local import LocalFileSystem
from torch import nn

import glassrun
from glassrun import GlassrunError
from glassrun._data.info import Dataset
from glassrun._runs.checkpoints import PARTS
from glassrun._util import names, redaction, withheld
from glassrun.summary import read_events

HUSH = "hush" + "hush"


def arguments(secret):
    return [
        *("--api-key", secret, f"--db=postgresql://me:{secret}@db/x", f"HF_TOKEN={secret}"),
        *(f"wandb.api_key={secret}", "--header", f"Authorization: Bearer {secret}"),
        *(f"https://files/a?X-Amz-Date={secret}&X-Amz-Signature={secret}", f"hf_{secret * 4}"),
    ]


def script(run_dir, secret, monkeypatch, **options):
    def net():
        model = toys.plain_net()
        model.password, model.mirror = secret, f"https://me:{secret * 20}@host/weights"
        return model

    def note(step):
        step.writer.add_text("command", shlex.join(sys.argv))

    monkeypatch.setattr(sys, "argv", ["train.py", *arguments(secret)])
    hparams = {
        "pad_token": "padding",
        "hub": {"token": secret, "mirrors": [Path(f"ftp://me:{secret}@host")]},
        "odbc": f"Server=db;Pwd={secret};Database=x",
    }
    hooks = {"eval": glassrun.every(2, toys.evaluator()), "note": glassrun.every(2, note)}
    options = {"steps": 4, "save_every": 2, "hparams": hparams, "hooks": hooks} | options
    return toys.trainer(run_dir, net, **options)


class Guarded(LocalFileSystem):
    """Local files behind URLs that need a password: guarded://me:PASSWORD@host/PATH."""

    protocol = "guarded"

    @classmethod
    def _strip_protocol(cls, path):
        if "://" in str(path):
            user, _, path = path.partition("@host")
            assert HUSH in user
        return LocalFileSystem._strip_protocol(path)


def guarded(name, secret=HUSH):
    return f"guarded://me:{secret}@host{Path(name).absolute().as_posix()}"


class Placed(glassrun.Problem):
    """The digits in `data`, used where they are."""

    def prepare(self, assets):
        info = Dataset("data", "digits").info
        self.features, self.kind = info.features, info.kind

    def existing(self, split):
        return [guarded(path) for path in Path("data/digits").glob(f"{split}-*")]


@dataclass(frozen=True, kw_only=True)
class KeyedHParams(glassrun.HParams):
    api_key: str = ""
    builds_with_key: bool = False


class Pixels(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1) / 255)


class Keyed(glassrun.Recipe):
    hparams_class = KeyedHParams

    def build(self):
        model = Pixels(64, 10)
        model.seen = [self.hparams.api_key] if self.hparams.builds_with_key else []
        return model


@pytest.fixture(autouse=True)
def _a_place_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLASSRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", HUSH)
    monkeypatch.setattr(withheld, "_urls", {})
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    glassrun.register_model("keyed")(Keyed)
    yield
    del names.entries("model")["keyed"]


def leaks(folder="."):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [str(one) for one in files if HUSH.encode() in bytes(one) + one.read_bytes()]


def test_no_planted_secret_reaches_a_file_a_page_or_a_message(cli, monkeypatch, caplog):
    said = []

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["glassrun", *line.split()])
        done = cli(*line.split(), status=status)
        said.append(done.stdout + done.stderr)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    trainer = script("script", HUSH, monkeypatch, tracker="mlflow")
    trainer.run()
    glassrun.debug.report(trainer, "script.html", quick=True)
    glassrun.debug.fork(script("script", HUSH, monkeypatch), step=3, run_dir="forked").run()

    data, run, key = guarded("data"), guarded("run"), f"--hparams api_key={HUSH}"
    command(f"datagen --problem digits --data-dir {data}")
    given = f"--model keyed --data-dir {data} {key} --train-steps 4"
    command(f"train {given} --run-dir {run} --no-check")
    command(f"train {given} --run-dir warm --no-check --warm-start {run}")
    command(f"fork --run-dir {run} --step 2 --output child {key}")
    command(f"report --run-dir {run} --quick --output run.html")
    command(f"export --run-dir {run} --output model.safetensors")
    command("compare script forked warm child")
    storage = f"--storage sqlite:///study.db?password={HUSH}"
    command(f"tune --sweep-dir sweep {given} --trials 1 --range learning_rate=0.01..0.1 {storage}")
    choices = f"--trials 2 --range api_key={HUSH}1,{HUSH}2"
    command(f"tune --sweep-dir keys {given.replace(key, '')} {choices}")
    glassrun.datagen(Placed(), "placed")
    for action in ("info", "verify"):
        command(f"records {action} {Placed().existing('eval')[0]}")
    command(f"average --run-dir {run} --last 1")

    command(f"train {given} --run-dir refused --hparams api_key=[{HUSH}1]", status=1)
    command(f"train {given} --run-dir refused --hparams api_key={HUSH},oops", status=1)
    command(f"train {given} --run-dir refused HF_TOKEN={HUSH}", status=2)
    command(f"eval --run-dir {guarded('absent')}", status=1)

    assert leaks() == []
    assert [text for text in (*said, caplog.text) if HUSH in text] == []
    assert (
        "padding" in Path("script.html").read_text()
        and b"padding" in Path("mlflow.db").read_bytes()
    )


def test_a_run_resumes_with_a_rotated_secret_and_refuses_other_changes(monkeypatch, caplog):
    script("run", HUSH, monkeypatch).run()
    script("run", f"{HUSH}2", monkeypatch, steps=8).run()
    assert "a change would go unseen: hparams.hub.token, " in caplog.text
    script("whole", HUSH, monkeypatch, steps=8).run()
    toys.assert_identical(toys.weights("run"), toys.weights("whole"))
    moved = script("run", HUSH, monkeypatch, steps=9)
    moved.hparams["odbc"] = f"Server=other;Pwd={HUSH};Database=x"
    with pytest.raises(GlassrunError, match=r"Server=db;Pwd=\*\*\*redacted.* -> 'Server=other"):
        moved.run()


@pytest.mark.filterwarnings("error::glassrun.GlassrunWarning")
def test_what_an_older_run_holds_is_neither_shown_nor_passed_on(cli, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(redaction, "_is_secret", lambda name, value: False)
        older.setattr(redaction, "_text", str)
        older.setattr(redaction, "_short_text", str)
        for name in ("a", "b"):
            script(name, HUSH + name, monkeypatch, hooks={}).run()
    assert {"run.json", "history.json", PARTS} < {Path(k).name for k in leaks("a")}
    assert HUSH not in cli("compare", "a", "b").stdout
    assert HUSH not in glassrun.debug.report(glassrun.Run("a"), quick=True).read_text()
    glassrun.debug.fork(script("a", HUSH, monkeypatch, hooks={}), step=3, run_dir="fork").run()
    assert leaks("fork") == []
    (shown,) = (one.value for one in read_events("fork") if one.kind == "hparams")
    assert shown["pad_token"] == "padding"
    assert script("a", HUSH, monkeypatch, hooks={}, steps=6).run().steps[-1] == 6
    assert HUSH not in Path("a/run.json").read_text() + Path("a/history.json").read_text()


@pytest.mark.parametrize("builds_with_key", [False, True])
def test_a_secret_hparam_is_asked_for_by_what_needs_it(builds_with_key, cli, monkeypatch):
    glassrun.datagen("digits", "data")
    hparams = {"api_key": HUSH, "builds_with_key": builds_with_key}
    run = glassrun.train(
        model="keyed", data_dir="data", run_dir="run", hparams=hparams, train_steps=2, check=False
    )
    asks = "The hparam 'api_key' is needed, and its secret was not stored"
    done = cli("eval", "--run-dir=run", "--batch-size=99", status=int(builds_with_key))
    assert (asks in done.stderr) == builds_with_key
    assert asks in cli("train", "--run-dir=run", "--train-steps=3", status=1).stderr
    cli("train", "--run-dir=run", "--train-steps=3", "--hparams=api_key=rotated")
    monkeypatch.setenv("GLASSRUN_SECRETS", "other=1 'api_key=given again'")
    cli("train", "--run-dir=run", "--train-steps=4")
    assert run.steps[-1] == 4 and run.load().seen == ["given again"] * builds_with_key


def test_a_urls_secret_is_asked_for_by_what_needs_it(cli, monkeypatch):
    glassrun.datagen("digits", guarded("data"))
    run = glassrun.train(model="linear", data_dir=guarded("data"), run_dir="run", train_steps=2)
    count = len(glassrun.datagen(Placed(), "placed")["train"])
    assert len(run.records("train")) == count
    by_placed = ("train", "--model=linear", "--data-dir=placed", "--run-dir=b", "--train-steps=1")

    withheld._urls.clear()  # As in a new process.
    assert run.load()
    for command in (("eval", "--run-dir=run"), by_placed):
        assert "its secret was not stored. Give the whole URL" in cli(*command, status=1).stderr
    assert len(glassrun.datagen(Placed(), "placed")["train"]) == count

    withheld._urls.clear()
    monkeypatch.setenv("GLASSRUN_SECRETS", f"guarded://me:{HUSH}2@host")
    assert "accuracy" in json.loads(cli("eval", "--run-dir=run", "--json").stdout)
    cli(*by_placed, "--no-check")
