"""The hooks that ship for looking at a run. None of them changes it."""

from collections.abc import Generator
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from glassrun._torch.distributed.processes import current_processes
from glassrun._torch.modules import plain_name
from glassrun._training.step import Step
from glassrun._util.errors import GlassrunError, log, unknown_name


class Histograms:
    """Logs each trained weight under `weights/`, and its gradient under `gradients/`."""

    def __call__(self, step: Step) -> None:
        for name, weight in step.model.named_parameters():
            if weight.requires_grad:
                step.writer.add_histogram(f"weights/{plain_name(name)}", weight, step.number)
            if weight.grad is not None:
                gradient = weight.grad.to_dense()
                step.writer.add_histogram(f"gradients/{plain_name(name)}", gradient, step.number)


@dataclass(frozen=True)
class SampleImages:
    """Logs the batch's first images as the model gets them, after augmentation.

    `feature` is their name, or position, in the batch. Channels may come first or last. Images
    that are not uint8 are stretched over the range of the screen.
    """

    feature: str | int
    _: KW_ONLY
    count: int = 16

    def __call__(self, step: Step) -> None:
        if isinstance(step.batch, dict) and self.feature not in step.batch:
            raise unknown_name("feature", str(self.feature), step.batch)
        images: Tensor = step.batch[self.feature][: self.count]
        images = images.unsqueeze(-1) if images.ndim == 3 else images
        if images.ndim != 4 or not {images.size(1), images.size(3)} & {1, 3, 4}:
            raise GlassrunError(
                f"The feature {self.feature!r} has shape {list(images.shape)}, and SampleImages "
                "needs [batch, height, width] with 1, 3 or 4 channels, first or last."
            )
        if images.dtype != torch.uint8:
            low, high = images.float().aminmax()
            images = (images - low) / (high - low).clamp_min(1e-12)
        layout = "NHWC" if images.size(3) in (1, 3, 4) else "NCHW"
        step.writer.add_images(f"samples/{self.feature}", images, step.number, dataformats=layout)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Traces the next `steps` steps into `profile/`, for Perfetto or chrome://tracing."""

    steps: int = 5

    def __call__(self, step: Step) -> Generator[None]:
        path = step.run_dir / "profile" / f"{step.number:08}.trace.json"
        if current_processes().rank:
            return
        profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
        profiler.start()
        traced = 0
        try:
            while traced < self.steps:
                yield
                traced += 1
        finally:
            profiler.stop()
            if traced:
                path.parent.mkdir(exist_ok=True)
                profiler.export_chrome_trace(str(path))
                log.info(f"Wrote a trace of {traced} steps to {path}")
