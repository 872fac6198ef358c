import os
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason=f"PyTorch {torch.__version__} cannot host a device written in Python; 2.10 can",
)
@pytest.mark.slow
def test_everything_runs_on_the_pretend_device(spawn, tmp_path):
    """By hand: GLASSRUN_TEST_DEVICE=pretend pytest tests/devices/on_device"""
    env = os.environ | {"GLASSRUN_TEST_DEVICE": "pretend", "CUDA_VISIBLE_DEVICES": ""}
    options = ["--quiet", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    tests = spawn("-m", "pytest", Path(__file__).with_name("on_device"), *options, env=env)
    output, errors = tests.communicate()
    assert tests.returncode == 0, output + errors
