"""These tests run on the device that GLASSRUN_TEST_DEVICE names: pretend, or cuda."""

import contextlib
import os
import warnings

import pytest
import torch

DEVICE = os.environ.get("GLASSRUN_TEST_DEVICE")
if DEVICE == "pretend":
    from pretend_device import backend


@pytest.fixture(scope="session")
def device():
    return DEVICE or pytest.skip("GLASSRUN_TEST_DEVICE is not set")


@pytest.fixture
def pretend(device):
    """The pretend device's accounts and limits."""
    return backend if device == "pretend" else pytest.skip("needs the pretend device")


@pytest.fixture
def waits_in(device, caplog):
    """Each place where the host waits for the device during some steps, after the first three."""
    caplog.set_level("WARNING", "glassrun")  # The progress line reads the loss.

    def watch(trainer, count):
        with contextlib.closing(trainer.iterate()) as steps:
            for _ in range(3):
                next(steps)
            with _pretend_waits() if device == "pretend" else _cuda_waits() as waits:
                for _ in range(count):
                    next(steps)
        return waits

    return watch


@contextlib.contextmanager
def _pretend_waits():
    backend.waits.clear()
    yield (waits := [])
    waits += backend.waits


@contextlib.contextmanager
def _cuda_waits():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield (waits := [])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in seen if "a synchronizing" in str(w.message)]
