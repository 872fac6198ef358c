import multiprocessing
import os
import sys

import numpy as np
import pytest

from glassrun import InputReader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture
def start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("settled", [False, True])
def test_workers_run_a_lambda_under_any_python(start_method, settled):
    start_method(None)
    if settled:
        multiprocessing.get_context()  # Any library may do this, and it fixes the default.
    reader = InputReader({"x": np.arange(4)}, batch_size=4, map=lambda one, rng: os.getpid())
    assert os.getpid() not in next(iter(reader)).tolist()


def test_a_program_that_asks_for_spawn_gets_it(start_method):
    from glassrun._data.readers.prefetch import in_processes

    start_method("spawn")
    forked = f"{__name__!r} in __import__('sys').modules"
    assert list(in_processes(eval, iter([forked]), 1)) == [False]
