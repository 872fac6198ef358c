import errno
import json
import os
import stat
import sys
import threading
import time

import pytest
import toys

from glassrun import GlassrunError
from glassrun._util import locks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="imitates POSIX file systems")


@pytest.fixture(autouse=True)
def _short_leases(monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)


def test_a_trainer_on_another_machine_is_seen_without_the_kernel(tmp_path, monkeypatch):
    def beat():
        record = {"token": "theirs", "machine": "another", "time": time.time()}
        (tmp_path / ".new").write_text(json.dumps(record))
        (tmp_path / ".new").replace(tmp_path / ".lock.lease")

    def keep_beating():
        while not died.wait(0.02):
            beat()

    beat()
    died, other = threading.Event(), threading.Thread(target=keep_beating)
    other.start()
    try:
        with pytest.raises(GlassrunError, match="Another trainer"):
            toys.trainer(tmp_path).run()
    finally:
        died.set()
        other.join()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    assert toys.trainer(tmp_path).run().steps == [10]


def test_a_file_system_without_locks_or_synced_folders_works(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def files_only(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr("fcntl.flock", no_locks)
    monkeypatch.setattr(os, "fsync", files_only)
    first = toys.trainer(tmp_path).iterate()
    next(first)
    with pytest.raises(GlassrunError, match="Another trainer"):
        toys.trainer(tmp_path).run()
    first.close()
    assert toys.trainer(tmp_path).run().steps == [1, 10]
