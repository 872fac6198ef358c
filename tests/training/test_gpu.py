import warnings

import pytest
import torch
import toys

from glassrun import InputReader

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize(("nonfinite", "waits_per_step"), [("stop", 1), ("ignore", 0)])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_step_waits_for_the_device_only_to_check_it(
    tmp_path, recwarn, caplog, nonfinite, waits_per_step, precision
):
    caplog.set_level("WARNING", "glassrun")  # The progress line reads the loss.
    options = {"clip_norm": 1.0, "microbatches": 2, "log_every": 1, "ema": 0.9, "steps": 30}
    steps = toys.trainer(
        tmp_path, toys.noisy_net, device="cuda", nonfinite=nonfinite, precision=precision, **options
    ).iterate()
    for _ in range(5):
        next(steps)
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for _ in range(20):
            next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [one for one in recwarn if "called a synchronizing" in str(one.message)]
    assert len(waits) == 20 * waits_per_step


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_resume_on_the_device_is_bit_identical(tmp_path, precision):
    for name, sittings in (("whole", [20]), ("resumed", [7, 20])):
        for steps in sittings:
            data = InputReader(toys.points(), batch_size=16)
            options = {"device": "cuda", "precision": precision, "steps": steps}
            toys.trainer(tmp_path / name, toys.noisy_net, data=data, **options).run()
    toys.assert_identical(toys.weights(tmp_path / "whole"), toys.weights(tmp_path / "resumed"))
