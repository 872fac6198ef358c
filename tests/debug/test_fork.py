import shutil
import warnings

import pytest
import torch
import toys
import troubled
from ranks import forks, on_processes
from troubled import adam, assert_relived, lived

import glassrun
from glassrun import GlassrunError
from glassrun._core.journal import read_journal
from glassrun.debug import fork
from glassrun.summary import read_scalars


def trainer(run_dir, **options):
    return toys.trainer(run_dir, toys.noisy_net, **{"steps": 20, "ema": 0.9, **options})


@pytest.fixture
def parent(tmp_path):
    made = trainer(tmp_path / "parent", log_every=1)
    return made, lived(made)


@pytest.mark.parametrize("step", [0, 7])
def test_a_fork_without_edits_ends_as_its_parent_did(parent, tmp_path, step):
    before = troubled.contents(tmp_path / "parent")
    child = fork(parent[0], tmp_path / "child", step=step).run()
    for file in ("model", "average", "optimizer"):
        toys.assert_identical(
            *(toys.weights(p, file=file) for p in (child.path, tmp_path / "parent"))
        )
    assert (read_journal(child.path) == read_journal(tmp_path / "parent")).all()
    assert troubled.contents(tmp_path / "parent") == before


def test_the_edits_are_stored_so_that_a_fork_resumes_and_rewinds(parent, tmp_path):
    original, seen = parent
    skipped = seen[9][2][:3]
    edits = {"step": 7, "skip_examples": skipped, "skip_steps": [12]}
    whole = lived(fork(original, tmp_path / "whole", **edits), {n: seen[n] for n in range(1, 8)})
    for step in fork(original, tmp_path / "cut", **edits).iterate():
        if step.number == 8:
            break
    trainer(tmp_path / "cut").run()
    toys.assert_identical(toys.weights(tmp_path / "cut"), toys.weights(tmp_path / "whole"))
    for number in range(8, 21):
        assert whole[number][2] == [one for one in seen[number][2] if one not in skipped]
    toys.assert_identical(whole[12][3], whole[11][3])
    assert read_journal(tmp_path / "whole")["applied"].tolist() == [1] * 11 + [0] + [1] * 8
    assert_relived(trainer(tmp_path / "cut"), whole, [3, 9, 12, 19])
    curve = read_scalars(tmp_path / "whole" / "train")["."]["loss"]
    assert list(curve.values) == pytest.approx([whole[n][0] for n in range(1, 21)])


def test_a_fork_of_a_fork_keeps_the_earlier_skips(parent, tmp_path):
    child = fork(parent[0], tmp_path / "child", step=2, skip_examples=range(50))
    child.run()
    seen = lived(fork(child, tmp_path / "grandchild", step=10, skip_examples=range(50, 60)))
    assert min(min(step[2]) for step in seen.values()) == 60


def test_a_fork_from_before_its_parents_own_fork_keeps_those_skips_too(parent, tmp_path):
    child = fork(parent[0], tmp_path / "child", step=12, skip_examples=range(50), skip_steps=[15])
    child.run()
    grandchild = fork(child, tmp_path / "grandchild", step=4).run()
    assert (read_journal(grandchild.path) == read_journal(tmp_path / "child")).all()
    assert fork(child, tmp_path / "grandchild", step=4).run().steps[-1] == 20


@pytest.mark.parametrize("step", [0, 5])
def test_a_fork_of_a_run_that_was_since_trained_anew_is_not_taken_for_a_new_one(
    parent, tmp_path, step
):
    fork(parent[0], tmp_path / "child", step=step).run()
    fork(parent[0], tmp_path / "child", step=step)
    (again := trainer(tmp_path / "parent", seed=1, resume="restart")).run()
    with pytest.raises(GlassrunError, match="trained anew"):
        fork(again, tmp_path / "child", step=step)


def test_a_fork_takes_changed_settings_from_its_step_on(parent, tmp_path):
    changed = trainer(tmp_path / "parent", optimizer=adam(0.5))
    journal = read_journal(fork(changed, tmp_path / "child", step=7).run().path)
    assert journal["rate"].tolist() == pytest.approx([0.001] * 7 + [0.5] * 13)
    assert journal["loss"][7] == pytest.approx(parent[1][8][0], rel=1e-7)


def test_bad_edits_are_refused_and_leave_nothing(parent, tmp_path):
    for edits, message in [
        ({"step": 21}, "from 0 to 20"),
        ({"step": 5, "skip_steps": [5]}, "too late to skip step 5"),
        ({"step": 5, "skip_examples": [101]}, "from 0 to 100"),
        ({"step": 5, "skip_examples": "12"}, "whole numbers"),
        ({"step": 5, "skip_steps": range(6, 10**15)}, "at most 1,000,000"),
    ]:
        with pytest.raises(GlassrunError, match=message):
            fork(parent[0], tmp_path / "child", **edits)
        assert [path.name for path in tmp_path.iterdir()] == ["parent"]


def test_only_the_same_fork_may_be_there_already(parent, tmp_path):
    fork(parent[0], tmp_path / "child", step=5).run()
    assert fork(parent[0], tmp_path / "child", step=5).run().steps[-1] == 20
    for name in ("child", "parent"):
        with pytest.raises(GlassrunError, match="not this fork"):
            fork(parent[0], tmp_path / name, step=6)


def test_the_command_forks_a_registered_run_with_other_hparams(tmp_path, cli):
    glassrun.datagen(troubled.Digits(), tmp_path / "data")
    names = {"problem": "digits", "model": "linear", "data_dir": tmp_path / "data"}
    glassrun.train(run_dir=tmp_path / "a", train_steps=20, **names)
    flags = "--run-dir", tmp_path / "a", "--step", 12, "--output", tmp_path / "deep" / "b"
    assert "3,17" in cli("fork", *flags, "--skip-steps", "9-x", status=1).stderr
    cli("fork", *flags, "--skip-steps", "13-14", "--hparams", "learning_rate=0.5")
    child = glassrun.Run(tmp_path / "deep" / "b")
    assert child.config["hparams"]["learning_rate"] == 0.5 and child.load() is not None
    assert read_journal(child.path)["applied"].sum() == 18
    assert all(glassrun.debug.rewind(child, step).exact for step in (5, 18))


def test_a_fork_inside_its_parent_is_refused(parent, tmp_path):
    with pytest.raises(GlassrunError, match="inside the run"):
        fork(parent[0], tmp_path / "parent" / "child", step=5)


def test_a_fork_may_have_another_seed(parent, tmp_path):
    child = fork(trainer(tmp_path / "parent", seed=5), tmp_path / "child", step=7)
    seen = lived(child, {n: parent[1][n] for n in range(1, 8)})
    assert seen[8][2] != parent[1][8][2]
    assert_relived(child, seen, [4, 12])


@pytest.mark.filterwarnings("ignore::glassrun.GlassrunWarning")
def test_a_fork_changes_what_a_resume_cannot_and_holds_the_data_that_its_parent_did(tmp_path, cli):
    glassrun.datagen(troubled.Digits(), tmp_path / "data")
    names = {"problem": "digits", "model": "mlp", "hparams": "hidden_sizes=[8]", "eval_every": 0}
    glassrun.train(run_dir=tmp_path / "a", train_steps=6, data_dir=tmp_path / "data", **names)
    (tmp_path / "data").rename(tmp_path / "a" / "data")
    flags = "--run-dir", tmp_path / "a", "--step", 3, "--output", tmp_path / "b"
    flags += "--data-dir", tmp_path / "a" / "data", "--hparams"
    for unfit in ("hidden_sizes=[9]", "optimizer=sgd"):
        assert "No fork was made" in cli("fork", *flags, unfit, status=1).stderr
        assert [path.name for path in tmp_path.iterdir()] == ["a"]
    cli("fork", *flags, "dropout=0.4,batch_size=7")
    shown = cli("diff", tmp_path / "a", tmp_path / "b", "--data-dir", tmp_path / "a" / "data")
    assert "part at step 4" in shown.stdout and "trainer.check" not in shown.stdout
    shutil.rmtree(tmp_path / "a")
    early, late = (glassrun.debug.rewind(tmp_path / "b", step) for step in (2, 5))
    assert early.exact and late.exact and (len(early.examples), len(late.examples)) == (64, 7)
    assert late.model.layers[2].p == 0.4


def train_and_fork(rank, folder, parallel):
    (made := trainer(folder / "parent", steps=8, parallel=parallel)).run()
    with warnings.catch_warnings(record=True, action="always") as doubts:
        fork(made, folder / "child", step=5).run()
    return [str(one.message) for one in doubts]


@forks
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_processes_make_one_fork_together(tmp_path, parallel):
    doubts = on_processes(2, train_and_fork, tmp_path, parallel)[0]
    child, parent = (glassrun.Run(tmp_path / n).load(toys.noisy_net) for n in ("child", "parent"))
    if parallel == "ddp":
        assert not doubts
        toys.assert_identical(child.state_dict(), parent.state_dict())
    else:
        assert all("shards have been joined" in one for one in doubts)
        torch.testing.assert_close(child.state_dict(), parent.state_dict(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_scripts_fork_may_have_another_batch_size(tmp_path, mixed):
    def sized(folder, size):
        points = toys.points(200)
        source = glassrun.Mixture({"a": points, "b": toys.points(90)}) if mixed else points
        return toys.trainer(tmp_path / folder, data=glassrun.InputReader(source, batch_size=size))

    sized("parent", 10).run()
    child = fork(sized("parent", 8), tmp_path / "child", step=5)
    assert [len(step.examples) for step in child.iterate()] == [8] * 5
    moments = [glassrun.debug.rewind(child, step) for step in (3, 8)]
    assert [(len(one.examples), one.exact) for one in moments] == [(10, True), (8, True)]
