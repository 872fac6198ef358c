import random
import shutil
import time
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import toys
import troubled
from ranks import forks, on_processes
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from troubled import adam, assert_relived, lived

import glassrun
from glassrun import GlassrunError, GlassrunWarning, Schedule, every
from glassrun._core.journal import ENTRY, read_journal
from glassrun._runs.retention import Earlier
from glassrun.debug import rewind
from glassrun.debug._report.page import report_page


class Shaker:
    """A hook that steers: it has state, draws random numbers, and changes weights and settings."""

    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        step.model[2].p = 0.1 * (self.calls % 4)
        step.model[3].bias.requires_grad = self.calls % 2 == 0
        step.model[0].weight.data += 0.01 * self.calls * torch.randn(8, 4)
        step.writer.add_scalar("calls", self.calls, step.number)
        (step.run_dir / "calls.txt").write_text(str(self.calls))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]


def twice(update):
    for _ in range(2):
        update.backward()
        update.apply()


def take_the_average(step):
    with step.averaged() as model:
        averaged = model[3].weight.detach().clone()
    step.model[3].weight.data.copy_(averaged)


def attempt(run_dir, steps, rate, **options):
    hooks = {"shake": every(4, Shaker()), "average": every(7, take_the_average)}
    hooks["eval"] = every(3, toys.evaluator())
    options = {"model": toys.noisy_net, "ema": 0.9, "hooks": hooks} | options
    return toys.trainer(run_dir, steps=steps, optimizer=adam(rate), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"earlier_gb": 0},
        {"update": twice, "save_every": 5},
        {"scheduler": lambda one: lr_scheduler.ReduceLROnPlateau(one, patience=0), "earlier_gb": 0},
    ],
    ids=["from the start", "custom update", "plateau"],
)
def test_any_step_is_relived_across_resumes_with_other_settings(tmp_path, options):
    options = {"keep": 1, **options}
    seen = lived(attempt(tmp_path, 10, 0.05, schedule=Schedule("cosine", warmup=3), **options))
    lived(attempt(tmp_path, 21, 0.01, schedule=lambda n: 0.9**n, clip_norm=0.3, **options), seen)
    lived(attempt(tmp_path, 30, 0.03, microbatches=2, **options), seen)
    last = attempt(tmp_path, 30, 0.03, **options)
    before = troubled.contents(tmp_path)
    # The weights that enter steps 11 and 22 have also been through the hooks of a run's end.
    assert_relived(last, seen, [1, 10, 12, 23, 30, *random.Random(0).sample(range(2, 10), 2), 17])
    assert [rewind(last, n).loss for n in (11, 22)] == [seen[11][0], seen[22][0]]
    assert troubled.contents(tmp_path) == before


def test_a_scheduler_replays_with_the_settings_that_it_had(tmp_path):
    def trainer(steps, gamma):
        decay = lambda one: lr_scheduler.ExponentialLR(one, gamma)  # noqa: E731
        return toys.trainer(tmp_path, steps=steps, scheduler=decay, keep=1)

    seen = lived(trainer(16, 0.7), lived(trainer(8, 0.95)))
    assert_relived(trainer(16, 0.7), seen, [6, 14])


def test_a_hook_that_runs_by_the_clock_is_replayed_where_it_ran(tmp_path):
    def trainer(period):
        return attempt(tmp_path, 12, 0.05, hooks={"shake": every(period, Shaker())})

    seen = lived(trainer(timedelta(microseconds=1)))
    assert_relived(trainer(timedelta(hours=1)), seen, [9])


def test_live_objects_are_given_back_and_training_goes_on_as_it_would_have(tmp_path):
    def trainer(name):
        torch.manual_seed(0)
        return attempt(tmp_path / name, 20, 0.05, model=toys.noisy_net(), save_every=12)

    seen, watched = lived(trainer("alone")), trainer("watched")
    for step in watched.iterate():
        if step.number == 14:
            while 12 not in glassrun.Run(watched.run_dir).steps:
                time.sleep(0.01)
            assert_relived(watched, seen, [3, 10])
    toys.assert_identical(toys.weights(tmp_path / "watched"), toys.weights(tmp_path / "alone"))
    assert_relived(watched, seen, [2, 7, 18])
    toys.assert_identical(dict(watched.model.state_dict()), toys.weights(tmp_path / "alone"))


def test_a_trained_module_with_no_early_checkpoint_is_refused(tmp_path):
    trainer = toys.trainer(tmp_path, toys.plain_net(), earlier_gb=0, save_every=5)
    seen = lived(trainer)
    with pytest.raises(GlassrunError, match="first weights are gone.*from 6 on"):
        rewind(trainer, 3)
    assert_relived(trainer, seen, [8])


def test_the_moment_is_ready_for_capture_with_its_own_dropout(tmp_path):
    (trainer := toys.trainer(tmp_path, toys.noisy_net)).run()
    moment = rewind(trainer, 6)
    with glassrun.capture(moment.model, "2") as seen, moment.seeded():
        assert toys.loss(moment.model, moment.batch).item() == moment.loss
    assert (seen["2"][0] == 0).any() and "matches the journal" in str(moment)


class Counter:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield toys.points(8, seed=self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


def test_a_stream_with_a_state_is_replayed(tmp_path):
    trainer = toys.trainer(tmp_path, data=Counter(), save_every=6)
    assert_relived(trainer, lived(trainer), [1, 4, 7, 9])


def test_a_plain_loader_is_replayed(tmp_path):
    def trainer(steps):
        rows = TensorDataset(*map(torch.tensor, toys.points().values()))
        loss = glassrun.supervised(torch.nn.functional.cross_entropy)
        data = DataLoader(rows, 16, shuffle=True)
        return toys.trainer(tmp_path, loss=loss, data=data, steps=steps, save_every=4)

    seen = lived(trainer(20), lived(trainer(9)))
    assert_relived(trainer(20), seen, [3, 9, 10, 19])


def test_a_generator_is_refused_with_what_still_works(tmp_path):
    (trainer := toys.trainer(tmp_path, data=iter(Counter()))).run()
    with pytest.raises(GlassrunError, match="read only once.*still work"):
        rewind(trainer, 3)


@pytest.fixture
def trained(tmp_path):
    (trainer := toys.trainer(tmp_path, save_every=4, keep=1)).run()
    return trainer


def test_a_step_out_of_range_is_refused(trained):
    for step in (0, -1, 11, 10**30):
        with pytest.raises(GlassrunError, match="from 1 to 10"):
            rewind(trained, step)


def test_a_scripts_run_needs_its_trainer(trained):
    with pytest.raises(GlassrunError, match="pass the Trainer"):
        rewind(glassrun.Run(trained.run_dir), 3)


def test_changed_code_is_named(trained):
    changed = toys.trainer(trained.run_dir, loss=lambda m, b: 2 * toys.loss(m, b))
    with pytest.warns(GlassrunWarning, match="not reproduce.*at step 5.*code of the loss"):
        assert rewind(changed, 7).exact is False


def test_changed_data_is_named(trained):
    def with_data(points):
        return toys.trainer(trained.run_dir, data=glassrun.InputReader(points, batch_size=16))

    with pytest.warns(GlassrunWarning, match="not reproduce.*other rows"):
        rewind(with_data(toys.points(seed=5)), 7)
    with pytest.raises(GlassrunError, match="data.examples was 101 and is 50"):
        rewind(with_data(toys.points(50)), 7)


def test_a_cut_journal_and_a_damaged_checkpoint_leave_the_replay_possible(trained, tmp_path):
    loss = rewind(trained, 7).loss
    (path := tmp_path / "journal.bin").write_bytes(path.read_bytes()[:100])
    (Earlier(tmp_path).path(4) / "model.safetensors").write_bytes(b"")
    with pytest.warns(GlassrunWarning, match="steps 4 to 7 cannot be verified"):
        moment = rewind(trained, 7)
    assert (moment.loss, moment.exact) == (loss, None)


def test_a_run_of_release_0_1_replays_with_a_note(tmp_path):
    zipfile.ZipFile(Path(toys.__file__).parent / "released/0.1.0/stored.zip").extractall(tmp_path)
    run = next(
        glassrun.Run(p.parent) for p in tmp_path.rglob("run.json") if '"mlp"' in p.read_text()
    )
    last = run.steps[-1]
    moment = rewind(run, last)
    assert moment.exact is None and "cannot be verified" in str(moment)
    assert glassrun.debug.diff(run, run).step is None
    assert "no journal to judge" in report_page(run, quick=True)
    # Another processor may round otherwise than the one that stored the run.
    child = glassrun.debug.fork(run, tmp_path / "fork", step=last - 1).run()
    torch.testing.assert_close(toys.weights(child.path), toys.weights(run.path), atol=1e-4, rtol=0)


def test_a_registered_run_replays_under_its_earlier_hparams(tmp_path, cli):
    glassrun.datagen(troubled.Digits(), tmp_path / "data")
    names = {"problem": "digits", "model": "mlp", "data_dir": tmp_path / "data", "keep": 1}
    hparams = {"train_steps": 8, "hidden_sizes": [16], "dropout": 0.2, "precision": "bfloat16"}
    run = glassrun.train(run_dir=tmp_path / "run", hparams=hparams, **names)
    glassrun.train(run_dir=run.path, hparams={"train_steps": 16, "learning_rate": 0.1})
    shutil.rmtree(run.path / "earlier")
    assert rewind(run, 14).exact
    shown = cli("probe", "--run-dir", run.path, "--step", 5, "layers.0", "--output", tmp_path)
    assert "matches the journal" in shown.stderr and "layers.0: [" in shown.stdout


def train_and_rewind(rank, run_dir):
    trainer = toys.trainer(run_dir, toys.noisy_net, save_every=4)
    assert_relived(trainer, lived(trainer), [3, 7])


@forks
def test_several_processes_relive_their_run_and_so_does_one_alone(tmp_path):
    on_processes(2, train_and_rewind, tmp_path / "run")
    moment = rewind(toys.trainer(tmp_path / "run", toys.noisy_net), 5)
    toys.assert_identical(dict(moment.model.state_dict()), toys.weights(tmp_path / "run", 4))
    assert (
        len(moment.examples) == 16
        and rewind(toys.trainer(tmp_path / "run", toys.noisy_net), 8).exact
    )


def test_the_moment_computes_at_the_steps_precision(tmp_path):
    (trainer := toys.trainer(tmp_path, toys.noisy_net, precision="bfloat16", steps=3)).run()
    with (moment := rewind(trainer, 3)).seeded():
        assert toys.loss(moment.model, moment.batch).item() == moment.loss


def test_a_step_that_is_not_written_yet_is_said_to_be_coming(tmp_path):
    for _ in toys.trainer(tmp_path, steps=1).iterate():
        with pytest.raises(GlassrunError, match="is training.*Try again"):
            rewind(toys.trainer(tmp_path, steps=1), 2)


def test_another_kind_of_optimizer_is_named(trained):
    with pytest.warns(GlassrunWarning, match="optimizer is of another kind"):
        rewind(toys.trainer(trained.run_dir, optimizer=toys.sgd), 7)


def test_zeros_that_begin_within_an_entry_leave_no_false_figures(trained, tmp_path):
    whole, content = read_journal(tmp_path), (tmp_path / "journal.bin").read_bytes()
    for end in range(ENTRY.itemsize, 2 * ENTRY.itemsize):
        (tmp_path / "journal.bin").write_bytes(content[:end].ljust(len(content), b"\0"))
        assert read_journal(tmp_path).tolist() == whole[:1].tolist()


def test_probe_names_the_type_that_a_tensor_had_in_its_step(tmp_path, cli):
    run, data = tmp_path / "run", tmp_path / "data"
    glassrun.datagen("digits", data)
    names = {"problem": "digits", "model": "mlp", "data_dir": data, "check": False}
    glassrun.train(run_dir=run, **names, hparams="precision=bfloat16,train_steps=2")
    shown = cli("probe", "--run-dir", run, "--step", 2, "layers.0", "--output", tmp_path / "out")
    assert shown.stdout.splitlines()[0].endswith(" bfloat16")
    assert (tmp_path / "out/layers.0.npz").exists()
