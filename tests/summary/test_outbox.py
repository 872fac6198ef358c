"""What reaches the disk through exits, kills, forks, threads and write errors."""

import errno
import os
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

from glassrun.summary import SummaryWriter, _outbox, read_events, read_scalars

PRELUDE = """
import os, sys, time
from glassrun.summary import SummaryWriter
writer = SummaryWriter(sys.argv[1])
"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork or resource limits")


@pytest.fixture
def script(spawn, tmp_path):
    """Start a process in which `writer` logs to `tmp_path`."""
    return lambda code: spawn("-c", PRELUDE + textwrap.dedent(code), tmp_path)


def succeeds(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors


def steps(folder, tag="x"):
    series = read_scalars(folder).get(".", {}).get(tag)
    return [] if series is None else series.steps.tolist()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("ending", ["pass", "raise KeyboardInterrupt", "del writer"])
def test_a_process_that_ends_without_closing_loses_nothing(script, tmp_path, ending):
    script(f"for step in range(1000): writer.add_scalar('x', 1.0)\n{ending}").wait(120)
    assert steps(tmp_path) == list(range(1000))


def test_events_logged_during_exit_are_written(spawn, tmp_path):
    code = """
import atexit, sys
atexit.register(lambda: writer.add_scalar("x", 1))
from glassrun.summary import SummaryWriter
writer = SummaryWriter(sys.argv[1])
writer.add_scalar("x", 1)
"""
    succeeds(spawn("-c", code, tmp_path))
    assert steps(tmp_path) == [0, 1]


def test_events_reach_the_disk_unasked_and_so_outlive_a_kill(script, tmp_path):
    process = script("for step in range(3): writer.add_scalar('x', 1.0)\ntime.sleep(600)")
    wait_until(lambda: len(steps(tmp_path)) == 3)
    process.kill()
    process.wait()
    assert steps(tmp_path) == [0, 1, 2]


@posix
def test_forked_children_log_beside_a_busy_parent(script, tmp_path):
    succeeds(
        script("""
        import multiprocessing
        def own_writer():
            SummaryWriter(sys.argv[1] + "/worker").add_scalar("x", 1.0)
        for child in range(8):
            for step in range(10_000):
                writer.add_scalar("parent", 1.0)
            if os.fork() == 0:
                writer.add_scalar("x", 1.0, 7 - child)
                os._exit(0)
            os.wait()
        worker = multiprocessing.get_context("fork").Process(target=own_writer)
        worker.start()
        worker.join()
    """)
    )
    assert steps(tmp_path, "parent") == list(range(80_000))
    assert sorted(steps(tmp_path)) == list(range(8))
    assert steps(tmp_path / "worker") == [0]


def test_threads_log_and_flush_together(tmp_path):
    def work(name):
        for step in range(5000):
            writer.add_scalar(name, 1.0, step)
            writer.add_scalar("shared", 1.0)
            if step % 2000 == 0:
                writer.flush()

    with SummaryWriter(tmp_path) as writer:
        threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert all(steps(tmp_path, name) == list(range(5000)) for name in "abcd")
    assert sorted(steps(tmp_path, "shared")) == list(range(20_000))


@posix
def test_thousands_of_runs_need_no_more_descriptors(script, tmp_path):
    succeeds(
        script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        writer.add_scalars("x", {str(key): key for key in range(2000)})
    """)
    )
    assert len(read_scalars(tmp_path)) == 2000


@posix
def test_a_full_disk_is_reported_and_loses_nothing_once_there_is_room(script, tmp_path):
    succeeds(
        script("""
        import resource
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, most))
        def fails(action):
            try:
                action()
            except OSError as error:
                return "tfevents" in str(error)
        for step in range(100):
            writer.add_scalar("x", 1.0)
        while not fails(lambda: writer.add_scalar("y", 1.0)):
            time.sleep(0.05)
        assert fails(writer.flush) and fails(writer.close)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        writer.close()
    """)
    )
    assert steps(tmp_path) == list(range(100))


def test_callers_wait_for_a_slow_disk_rather_than_fill_memory(tmp_path, monkeypatch):
    write = _outbox.EventFile.write
    monkeypatch.setattr(_outbox.EventFile, "write", lambda *call: (time.sleep(0.05), write(*call)))
    monkeypatch.setattr(_outbox, "MAX_SIZE", 100_000)
    with SummaryWriter(tmp_path) as writer:
        for _ in range(100):
            writer.add_tensor("x", np.zeros(10_000, np.uint8))
            assert len(writer._file.pending) <= 11
    assert len(list(read_events(tmp_path))) == 100


@pytest.mark.parametrize("interruption", [KeyboardInterrupt(), OSError(errno.EIO, "I/O error")])
def test_an_interrupted_flush_neither_loses_nor_repeats_events(tmp_path, monkeypatch, interruption):
    def interrupt(descriptor):
        writer.flush()  # As a signal handler might.
        raise interruption

    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("x", 1)
        with monkeypatch.context() as patch, pytest.raises(type(interruption)):
            patch.setattr(os, "fsync", interrupt)
            writer.flush()
        writer.add_scalar("x", 1)
    assert steps(tmp_path) == [0, 1]


@pytest.mark.parametrize("other", ["events.out.tfevents.9000000000.zz", "old.tfevents"])
def test_new_files_sort_after_all_that_are_there(tmp_path, other):
    (tmp_path / other).touch()
    for session in range(12):
        with SummaryWriter(tmp_path, filename_suffix=".mine") as writer:
            writer.add_scalar("x", 1, session)
    writer.add_scalar("x", 1, 12)
    writer.close()
    first, *ours = sorted(tmp_path.iterdir())
    assert first.name == other
    assert [steps(path) for path in ours] == [[step] for step in range(13)]
