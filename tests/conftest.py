import gc
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

# Several PyTorch processes with several threads each slow one another many times over.
for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"
# Without cached bytecode, each process that a test starts would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# With so many libraries loaded, each of the usual, frequent collections takes long.
gc.set_threshold(50_000)
paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
# A shell's background jobs ignore Ctrl-C, and the processes that tests start would inherit that.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """Workers must collect the same ids, and bytes such as gzip's hold the time of day."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def notices_stay_on():
    """An example may silence them, and later tests read them."""
    yield
    logging.getLogger("glassrun").setLevel(logging.INFO)


@pytest.fixture(autouse=True)
def no_tracer_stays_on():
    """It would make every later test of this process far slower."""
    before = sys.gettrace()
    yield
    left = sys.gettrace()
    sys.settrace(before)
    assert left == before


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files that other projects wrote."""
    folder = os.environ.get("GLASSRUN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GLASSRUN_TEST_DATA names no folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tensorflow_python():
    """An interpreter with TensorFlow, kept apart because TensorBoard changes when it finds it."""
    python = os.environ.get("GLASSRUN_TENSORFLOW_PYTHON")
    if not python:
        pytest.skip("GLASSRUN_TENSORFLOW_PYTHON is not set")
    return python


@pytest.fixture
def cli(capsys):
    """Run a command in this process, expecting an exit status."""
    from glassrun._cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        out, err = capsys.readouterr()
        assert code == status, err
        return subprocess.CompletedProcess(arguments, code, out, err)

    return run


@pytest.fixture
def spawn():
    """Start `python ARGUMENTS` as a real process, killed when the test ends."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        started.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
