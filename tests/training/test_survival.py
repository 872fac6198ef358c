import errno
import itertools
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import ordeal
import pytest
import torch
import toys
from boards import LOADERS, open_board

import glassrun
from glassrun import GlassrunError, GlassrunWarning, Run
from glassrun._runs import saver, tensor_files
from glassrun.summary import read_scalars

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that holds torch")


def outcome(run_dir):
    files = {name: toys.weights(run_dir, file=name) for name in ("model", "average", "optimizer")}
    curves = {
        run: dict(zip(tags["loss"].steps.tolist(), tags["loss"].values.tolist(), strict=True))
        for run, tags in read_scalars(run_dir).items()
        if run in ("train", "eval")
    }
    return {**files, **curves, "best": int(Run(run_dir).checkpoint("best").name)}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return outcome(ordeal.trainer(tmp_path_factory.mktemp("whole")).run().path)


def in_a_fork(job, *arguments):
    child = multiprocessing.get_context("fork").Process(target=job, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def at_each_disk_operation(patch, act):
    """Call `act` before each write, fsync, rename and unlink."""

    def guarded(operation):
        def call(*arguments, **options):
            act()
            return operation(*arguments, **options)

        return call

    for name in ("fsync", "rename", "replace", "unlink"):
        patch(os, name, guarded(getattr(os, name)))
    chunks = tensor_files.file_chunks

    def guarded_chunks(*arguments):
        for number, chunk in enumerate(chunks(*arguments)):
            if number < 2:
                act()
            yield chunk

    patch(saver, "file_chunks", guarded_chunks)


def die_at_operation(run_dir, fatal):
    count = itertools.count()
    at_each_disk_operation(setattr, lambda: next(count) == fatal and os.kill(os.getpid(), 9))
    ordeal.trainer(run_dir, steps=7, keep=1).run()


@forks
@pytest.mark.slow
def test_a_kill_at_each_disk_operation_loses_nothing(tmp_path):
    expected = outcome(ordeal.trainer(tmp_path / "whole", steps=7, keep=1).run().path)
    for fatal in itertools.count():
        run_dir = tmp_path / str(fatal)
        status = in_a_fork(die_at_operation, run_dir, fatal)
        assert status in (0, -9)
        assert ordeal.trainer(run_dir, steps=7, keep=1).run().steps == [7]
        toys.assert_identical(outcome(run_dir), expected)
        assert not list(run_dir.rglob("*.partial")), fatal
        if status == 0:
            break
    assert fatal > 40


def test_a_write_error_at_each_disk_operation_of_a_save_is_retried(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_PAUSES_BETWEEN_ATTEMPTS", (0, 0))
    expected = toys.weights(toys.trainer(tmp_path / "whole", steps=3).run().path)
    countdown = [None]

    def fail_once():
        if countdown[0] is not None:
            countdown[0] -= 1
            if countdown[0] == -1:
                raise OSError(errno.EIO, "Input/output error")

    at_each_disk_operation(monkeypatch.setattr, fail_once)
    for fatal in itertools.count():
        run_dir = tmp_path / str(fatal)
        toys.trainer(run_dir, steps=2).run()
        for _ in toys.trainer(run_dir, steps=3, keep=1).iterate():
            countdown[0] = fatal
        left, countdown[0] = countdown[0], None
        assert Run(run_dir).steps == [3]
        toys.assert_identical(toys.weights(run_dir), expected)
        if left >= 0:
            break
    assert fatal > 12


def test_a_full_disk_keeps_the_last_checkpoint_and_names_the_cause(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(saver, "_PAUSES_BETWEEN_ATTEMPTS", ())
    toys.trainer(tmp_path, steps=2).run()
    with pytest.warns(GlassrunWarning, match="No space left"), monkeypatch.context() as patch:
        patch.setattr("glassrun._runs.checkpoints.write_file", full)
        with pytest.raises(GlassrunError, match=r"checkpoints.00000010: .*No space left"):
            toys.trainer(tmp_path, save_every=4, keep=1).run()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["00000002"]
    assert toys.trainer(tmp_path, keep=1).run().steps == [10]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.find(b"15") if path.suffix == ".json" else -1] ^= 2
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_text("")])
@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, undisturbed, damage, file):
    for step in ordeal.trainer(tmp_path).iterate():
        if step.number == 15:
            break
    damage(tmp_path / "checkpoints/00000015" / file)
    with pytest.warns(GlassrunWarning, match="00000015.*damaged"):
        ordeal.trainer(tmp_path).run()
    toys.assert_identical(outcome(tmp_path), undisturbed)


def test_a_run_whose_only_checkpoint_is_damaged_is_not_started_again(tmp_path):
    flip_a_bit(toys.trainer(tmp_path).run().checkpoint() / "model.safetensors")
    with pytest.raises(GlassrunError, match="No earlier checkpoint"):
        toys.trainer(tmp_path, steps=20).run()


@pytest.mark.parametrize("file", ["run.json", "checkpoints/00000010/state.json"])
def test_a_newer_format_is_refused(tmp_path, file):
    toys.trainer(tmp_path).run()
    (tmp_path / file).write_text(
        json.dumps(json.loads((tmp_path / file).read_text()) | {"format": 99})
    )
    with pytest.raises(GlassrunError, match="format 99.*Upgrade"):
        toys.trainer(tmp_path, steps=20).run()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_saves_at_the_step_boundary(tmp_path, undisturbed, name):
    number = getattr(signal, name)
    handler = signal.getsignal(number)
    hooks = {"signal": lambda step: step.number == 8 and signal.raise_signal(number)}
    with pytest.raises(KeyboardInterrupt):
        ordeal.trainer(tmp_path, hooks=hooks).run()
    assert Run(tmp_path).steps[-1] == 8
    assert signal.getsignal(number) is handler
    toys.assert_identical(outcome(ordeal.trainer(tmp_path).run().path), undisturbed)


def test_a_ctrl_c_during_the_last_evaluation_is_not_swallowed(tmp_path):
    at_the_end = glassrun.every(1000, lambda step: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        toys.trainer(tmp_path, hooks={"signal": at_the_end}).run()
    assert Run(tmp_path).steps == [10]


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def twice(step):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The second Ctrl-C did not interrupt.")

    with pytest.raises(KeyboardInterrupt):
        toys.trainer(tmp_path, hooks={"signal": twice}).run()
    assert Run(tmp_path).steps == []


def signal_the_whole_job(run_dir):
    os.setsid()

    def signal_all(step):
        if step.number == 8:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.2)

    with pytest.raises(KeyboardInterrupt):
        ordeal.trainer(run_dir, workers=1, hooks={"signal": signal_all}).run()


@forks
def test_a_signal_that_also_reaches_the_data_workers_still_saves(tmp_path):
    assert in_a_fork(signal_the_whole_job, tmp_path) == 0
    assert Run(tmp_path).steps[-1] == 8


def kill_at(run_dir, number):
    def kill(step):
        if step.number == number:
            step.writer.flush()
            os.kill(os.getpid(), 9)

    ordeal.trainer(run_dir, workers=1, hooks={"kill": kill}).run()


@forks
@pytest.mark.parametrize("loader", LOADERS)
def test_tensorboard_shows_one_point_a_step_after_kills(tmp_path, undisturbed, loader):
    for number in (4, 14, 14, 18):
        assert in_a_fork(kill_at, tmp_path, number) == -9
    toys.assert_identical(outcome(ordeal.trainer(tmp_path).run().path), undisturbed)
    with open_board(tmp_path, loader) as board:
        for run in ("train", "eval"):
            shown = board.scalars(run, "loss", until=lambda points: points and points[-1][0] == 20)
            assert shown == list(undisturbed[run].items())
        assert b"Linear" in board.get("plugin/graphs/graph", run="train")


def test_the_save_is_a_snapshot_that_later_steps_cannot_reach(tmp_path, monkeypatch):
    write = saver.write_files
    monkeypatch.setattr(saver, "write_files", lambda *a: (time.sleep(0.2), write(*a))[1])
    seen = {}
    for step in toys.trainer(tmp_path, save_every=5).iterate():
        seen[step.number] = {
            name: torch.clone(one) for name, one in step.model.state_dict().items()
        }
    toys.assert_identical(toys.weights(tmp_path, 5), seen[5])
