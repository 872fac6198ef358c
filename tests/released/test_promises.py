"""Each release's programs keep working, and what it stored opens, evaluates and resumes."""

import json
import shutil
from pathlib import Path

import pytest
from released import stored, stored_0_2, stored_0_3, surface

import glassrun
from glassrun.summary import read_scalars

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))
# Each of these has its upgrade step in CHANGELOG.md.
INTENDED_BREAKS = ("Parameter default was changed eval_fraction",)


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


def test_the_python_api_has_no_unintended_break(release, tmp_path):
    surface.write_stubs(tmp_path / "api")
    found = surface.breakages(release / "api", tmp_path / "api")
    assert [one for one in found if not one.endswith(INTENDED_BREAKS)] == []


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


def test_stored_data_stays_in_use_and_is_never_split_anew_unasked(expected, release):
    def made():
        return Path("data/table/dataset.json").read_text(encoding="utf-8")

    before, options = json.loads(made()), {"source": Path("raw/table.csv")}
    glassrun.datagen("table", "data", **options)
    assert json.loads(made()) == before
    # The source turns up again, with a new time of writing.
    stored._write_raw_files(Path("raw"))
    before["sources"] = [str(Path("raw/table.csv").absolute())]
    Path("data/table/dataset.json").write_text(json.dumps(before), encoding="utf-8")
    if release.name not in ("0.1.0", "0.2.0"):  # Those held examples out in another way.
        glassrun.datagen("table", "data", **options)
        assert json.loads(made())["fingerprint"] == before["fingerprint"]
        return
    with pytest.raises(glassrun.GlassrunError, match="An earlier release made"):
        glassrun.datagen("table", "data", **options)
    assert json.loads(made()) == before
    glassrun.datagen("table", "data", force=True, **options)
    assert json.loads(made())["fingerprint"] != before["fingerprint"]


@pytest.mark.parametrize("name", [*stored.RUNS, *stored_0_2.NAMES, *stored_0_3.RUNS])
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


USES = {
    "fit": stored_0_2.predicted,
    "rewound": stored_0_2.rewound,
    "replayed": stored_0_3.replayed,
    "loader": lambda: stored_0_3.train_from_a_loader(stored.RESUMED_STEPS),
}


@pytest.mark.parametrize("name", USES)
def test_another_use_of_what_was_stored_gives_what_it_did(expected, name):
    if name not in expected:
        pytest.skip("the use is newer than this release")
    assert_same(USES[name](), expected[name])


def test_a_stored_sweep_goes_on(expected):
    stored.command(f"{stored.TUNE} 2")
    assert sorted(path.name for path in Path("sweep").glob("trial-*")) == [
        "trial-0000",
        "trial-0001",
    ]


@pytest.mark.parametrize("release", [Path(__file__).with_name("0.2.0")], ids=["0.2.0"])
def test_a_fit_without_a_digest_minds_a_change_to_its_source_and_not_to_a_neighbour(expected):
    stored._write_raw_files(Path("raw"))
    manifest, source = Path("runs/fit/data/table/dataset.json"), Path("raw/table.csv").absolute()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sources": [str(source)]}))
    source.with_name("other.csv").write_text("a,b\n1,2\n")
    options = {"run_dir": "runs/fit", "device": "cpu", "hparams": "train_steps=20,members=1"}
    glassrun.fit(source, **options)
    assert_same(stored_0_2.predicted(), expected["fit"])
    source.write_bytes(source.read_bytes().rstrip().rpartition(b"\n")[0])
    with pytest.raises(glassrun.GlassrunError, match="has changed since"):
        glassrun.fit(source, **options)
