"""Each release's programs keep working, and what it stored opens, evaluates and resumes."""

import json
import shutil
from pathlib import Path

import pytest
from released import stored, stored_0_2, surface

import glassrun
from glassrun.summary import read_scalars

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))
# No checkpoint still means the latest, for every run but those of `fit`, which 0.1.0 did not have.
RESTATED = {
    "0.1.0": {
        f"glassrun {command} --checkpoint": ("latest", "None")
        for command in ("decode", "eval", "export", "predict", "probe", "score")
    }
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """What the release measured. The working folder holds what it stored, moved from its place."""
    shutil.unpack_archive(release / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((release / "results.json").read_text(encoding="utf-8"))


def assert_same(found, expected, tolerance=1e-4):
    """A later version may report more. None stands for a figure that the data leaves undefined."""
    near = {k: v if v is None else pytest.approx(v, rel=tolerance) for k, v in expected.items()}
    assert {name: found[name] for name in expected} == near


def test_there_is_a_release_to_hold_to():
    assert RELEASES


def test_the_python_api_has_no_breaking_change(release, tmp_path):
    surface.write_stubs(tmp_path / "api")
    assert surface.breakages(release / "api", tmp_path / "api") == []


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("def probe(name, tensor)", "def probe(label, tensor)", "probe"),
        ("log_every=10", "log_every=20", "Trainer.__init__"),
        ("    path: object\n", "", "Run.path"),
        ("class Muon(", "class Moon(", "Muon"),
    ],
)
def test_the_api_check_sees_a_break(tmp_path, old, new, culprit):
    changed = shutil.copytree(RELEASES[0] / "api", tmp_path / "api") / "__init__.pyi"
    changed.write_text(changed.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    found = surface.breakages(RELEASES[0] / "api", changed.parent)
    assert found and all(line.startswith(f"api.{culprit}:") for line in found)


def test_no_command_flag_problem_model_or_hparam_is_gone(release):
    before = json.loads((release / "command_line.json").read_text(encoding="utf-8"))
    now = surface.command_line()
    assert before.keys() <= now.keys()
    assert [(what, one) for what in before for one in before[what] if one not in now[what]] == []


def test_no_flag_has_another_default_or_has_lost_its_own(release):
    path = release.parent / "defaults" / f"{release.name}.json"
    before, now = json.loads(path.read_text(encoding="utf-8")), surface.flag_defaults()
    changed = {flag: (old, now.get(flag)) for flag, old in before.items() if now.get(flag) != old}
    assert changed == RESTATED.get(release.name, {})


@pytest.mark.parametrize("name", [*stored.RUNS, *stored_0_2.NAMES])
def test_a_stored_run_evaluates_and_resumes_as_it_did(expected, name):
    if name not in expected:
        pytest.skip("the model is newer than this release")
    assert_same(stored.evaluate(name), expected[name])
    stored.resume(name)
    # Muon works in bfloat16 where the processor has it.
    tolerance = (
        1e-2 if glassrun.Run(f"runs/{name}").config["hparams"]["optimizer"] == "muon" else 1e-4
    )
    assert_same(stored.evaluate(name), expected[f"{name} resumed"], tolerance)
    curve = read_scalars(f"runs/{name}")["train"]["loss"]
    assert curve.steps.tolist() == [stored.STORED_STEPS, stored.RESUMED_STEPS]


def test_a_stored_script_resumes_with_its_hook_state(expected):
    assert_same(stored.train_from_python(stored.RESUMED_STEPS), expected["python"])


def test_a_stored_average_evaluates_as_it_did(expected):
    assert_same(stored.evaluate("mlp", "average"), expected["average"])


@pytest.mark.parametrize("name", ["fit", "rewound"])
def test_a_stored_fit_predicts_and_a_stored_run_rewinds_as_they_did(expected, name):
    if name not in expected:
        pytest.skip("the command is newer than this release")
    assert_same(stored_0_2.predicted() if name == "fit" else stored_0_2.rewound(), expected[name])


def test_a_stored_sweep_goes_on(expected):
    stored.command(f"{stored.TUNE} 2")
    assert sorted(path.name for path in Path("sweep").glob("trial-*")) == [
        "trial-0000",
        "trial-0001",
    ]
