"""Each extra's first command, in a new process that has only what that extra installs."""

import importlib.metadata
import json
import os
import re
import subprocess
import sysconfig
import tomllib
import urllib.request
import venv
from pathlib import Path

import buckets
import fsspec
import numpy as np
import pytest
import tiny_models
from hub import hub_service
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

import glassrun

pytestmark = pytest.mark.slow
PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DIGITS = "--problem digits --model linear --data-dir {made}/data --train-steps 2"
FIGURE = """
from matplotlib.figure import Figure
from glassrun.summary import SummaryWriter
with SummaryWriter("out") as writer:
    writer.add_figure("empty", Figure())
"""
# A command, and a file that it leaves.
COMMANDS = {
    "text": (
        "datagen --problem text --source {made}/lines.txt --data-dir out",
        "out/**/vocabulary.json",
    ),
    "decode": ("export --run-dir {made}/lm --format ctranslate2 --output out", "out/model.bin"),
    "tables": (
        "fit {made}/reviews.csv --ignore review --hparams train_steps=2 --run-dir out",
        "out/run.json",
    ),
    "onnx": ("export --run-dir {made}/run --output model.onnx", "model.onnx"),
    "tune": (
        f"tune {DIGITS} --sweep-dir out --trials 1 --range batch_size=16..32",
        "out/*/trial.json",
    ),
    "report": ("report --run-dir {made}/run --output report.html", "report.html"),
    "mlflow": (f"train {DIGITS} --run-dir out --tracker mlflow", "out/tracking.json"),
    "wandb": (f"train {DIGITS} --run-dir out --tracker wandb", "out/tracking.json"),
}


def needed_by(requirements):
    """The distributions that pip would install."""
    found, waiting = set(), list(map(Requirement, requirements))
    while waiting:
        one = waiting.pop()
        name = canonicalize_name(one.name)
        for extra in {"", *one.extras} - {extra for known, extra in found if known == name}:
            found.add((name, extra))
            needs = map(Requirement, requires(name))
            waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in found}


def requires(name):
    try:
        return importlib.metadata.requires(name) or []
    except importlib.metadata.PackageNotFoundError:  # The tests do without gcsfs.
        return []


@pytest.fixture(scope="module")
def owners():
    """The distributions that wrote each entry of site-packages."""
    found = {}
    for one in importlib.metadata.distributions():
        name = canonicalize_name(one.name)
        for entry in set(re.findall(r"^[^/,\n]+", one.read_text("RECORD") or "", re.MULTILINE)):
            found.setdefault(entry, set()).add(name)
    return found


@pytest.fixture
def install(owners, tmp_path, monkeypatch):
    """Make an environment of links to what some extras need, and return its Python."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        "GLASSRUN_CACHE": str(tmp_path / "cache"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def make(*extras):
        requirements = [one for extra in extras for one in EXTRAS[extra]]
        wanted = {"glassrun", *needed_by(PROJECT["dependencies"] + requirements)}
        venv.create(folder := tmp_path / "environment", symlinks=True)
        (packages,) = folder.glob("lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if owners.get(entry.name, wanted) & wanted:
                (packages / entry.name).symlink_to(entry)
        return folder / "bin/python"

    return make


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    tiny_models.reviews(folder / "reviews.csv")
    (lines := folder / "lines.txt").write_text("the cat sat down\n" * 60)
    glassrun.datagen("digits", folder / "data")
    glassrun.datagen("text", folder / "words", source=lines, vocabulary="words")
    small = "hidden_size=8,num_hidden_layers=1,num_heads=2,max_length=8,train_steps=2"
    glassrun.train(
        model="linear", hparams="train_steps=2", data_dir=folder / "data", run_dir=folder / "run"
    )
    glassrun.train(
        model="attention_lm", hparams=small, data_dir=folder / "words", run_dir=folder / "lm"
    )
    return folder


def run(python, command, **names):
    arguments = [word.format(**names) for word in command.split()]
    done = subprocess.run([python, "-m", "glassrun", *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    return done


def test_every_extra_is_tried():
    apart = {"plot", "pretrained", "remote", "serve"}
    assert {*COMMANDS, *apart} == EXTRAS.keys() - {"test", "docs", "lint"}


def test_an_extra_that_is_not_installed_is_named(install, made):
    with pytest.raises(AssertionError, match="from the 'tables' extra"):
        run(install(), COMMANDS["tables"][0], made=made)


@pytest.mark.parametrize("extra", COMMANDS)
def test_a_first_command_works(install, made, extra):
    command, result = COMMANDS[extra]
    run(install(extra), command, made=made)
    assert any(Path().glob(result))


def test_plot(install):
    subprocess.run([install("plot"), "-c", FIGURE], check=True)
    assert b"PNG" in next(Path("out").glob("events.*")).read_bytes()


def test_remote(install, tmp_path):
    with buckets.s3_service(tmp_path):
        run(install("remote"), "datagen --problem digits --data-dir s3://runs/data")
        assert fsspec.filesystem("s3", skip_instance_cache=True).find("runs/data")


def test_serve(install, made):
    command = [install("serve"), "-m", "glassrun", "serve", "--run-dir", made / "run", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert (url := re.search(r"http://\S+", line := server.stderr.readline())), line
            body = json.dumps({"inputs": [np.zeros((8, 8, 1), int).tolist()]}).encode()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert "class" in json.load(direct.open(f"{url[0]}/predict", body))["results"][0]
        finally:
            server.terminate()


def photos(folder):
    rng = np.random.default_rng(0)
    for number in range(40):
        (own := folder / ["cat", "dog"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (48, 48, 3), np.uint8)).save(own / f"{number}.jpg")
    return folder


@pytest.mark.parametrize(
    ("extras", "source", "flags", "model", "name"),
    [
        ([], photos, "", tiny_models.picture_encoder, "facebook/dinov2-small"),
        (
            ["tables"],
            tiny_models.reviews,
            "--ignore stars",
            tiny_models.text_encoder,
            "sentence-transformers/all-MiniLM-L6-v2",
        ),
    ],
    ids=["photos", "text"],
)
def test_fit_fetches_its_default_model_into_an_empty_cache(
    install, tmp_path, monkeypatch, extras, source, flags, model, name
):
    model(tmp_path / "models" / name)
    path = source(tmp_path / ("reviews.csv" if extras else "photos"))
    with hub_service(tmp_path / "models", tmp_path / "home") as hub:
        for variable, value in hub.variables.items():
            monkeypatch.setenv(variable, value)
        command = f"fit {{path}} {flags} --hparams train_steps=2,tuning=frozen --run-dir out"
        run(install("pretrained", *extras), command, path=path)
    assert glassrun.Run("out").config["hparams"]["pretrained"] == name
    weights = Path("out/assets/pretrained/model.safetensors").read_bytes()
    assert weights == (tmp_path / "models" / name / "model.safetensors").read_bytes()
