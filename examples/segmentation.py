"""A new kind of problem in one file: a class for every pixel.

glassrun datagen --import examples/segmentation.py --problem shapes --data-dir data
glassrun train --import examples/segmentation.py --problem shapes --model pixel_net \
    --train-steps 150 --data-dir data --run-dir runs/shapes
glassrun predict --import examples/segmentation.py --run-dir runs/shapes --input picture.png
glassrun export --import examples/segmentation.py --run-dir runs/shapes --output shapes.onnx
"""

from dataclasses import dataclass

import numpy as np
from torch import nn
from torch.nn import functional

import glassrun


@dataclass(frozen=True)
class Segmentation(glassrun.ArrayKind):
    """`mask` names the feature that holds each pixel's class."""

    mask: str
    classes: tuple[str, ...]

    def feature_names(self):
        return (*self.input_names, self.mask)

    def check(self, features):
        super().check(features)
        if features[self.mask].shape != features[self.inputs].shape[:2]:
            raise glassrun.GlassrunError("The mask needs the height and width of the image.")


@dataclass(frozen=True)
class MeanIoU(glassrun.Metric):
    """The pixels are summed over all batches first, and divided once."""

    both: np.ndarray
    either: np.ndarray

    def merge(self, other):
        return MeanIoU(self.both + other.both, self.either + other.either)

    def compute(self):
        present = self.either > 0
        return float(np.mean(self.both[present] / self.either[present]))


@glassrun.register_task(Segmentation)
class SegmentationTask(glassrun.Task):
    monitor = "mean_iou"
    output_name = "logits"

    def loss(self, model, batch):
        logits, mask = self.forward(model, batch), batch[self.kind.mask].long()
        loss = functional.cross_entropy(logits, mask)
        if model.training:
            return loss
        count = len(self.kind.classes)
        found, true = (functional.one_hot(one, count).bool() for one in (logits.argmax(1), mask))
        pixels = [one.sum((0, 1, 2)).cpu().numpy() for one in (found & true, found | true)]
        return {"loss": loss, "mean_iou": MeanIoU(*pixels)}

    def results(self, outputs, top):
        return {"mask": outputs["logits"].argmax(1).numpy()}

    def export_settings(self, model):
        return super().export_settings(model) | {"class_names": self.kind.classes}


@glassrun.register_problem("shapes")
class Shapes(glassrun.Problem):
    """A red and a blue square on a noisy ground."""

    features = {
        "image": glassrun.Feature("uint8", (16, 16, 3)),
        "mask": glassrun.Feature("uint8", (16, 16)),
    }
    kind = Segmentation("image", "mask", ("ground", "red", "blue"))

    def generate(self, split):
        rng = np.random.default_rng(0 if split == "train" else 1)
        colours = np.array([[110, 110, 110], [170, 90, 90], [90, 90, 170]])
        for _ in range(400 if split == "train" else 100):
            mask = np.zeros((16, 16), np.uint8)
            for number, (top, left) in enumerate(rng.integers(0, 11, (2, 2)), 1):
                mask[top : top + 6, left : left + 6] = number
            image = colours[mask] + rng.normal(0, 25, (16, 16, 3))
            yield {"image": image.clip(0, 255).astype(np.uint8), "mask": mask}


class PixelNet(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.standardize = glassrun.Standardize(data)
        self.layers = nn.Sequential(
            nn.Conv2d(data.input_shape[2], 16, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(16, len(data.kind.classes), 3, padding=1),
        )

    def forward(self, images):
        return self.layers(self.standardize(images).permute(0, 3, 1, 2))


@glassrun.register_model("pixel_net")
class PixelNetRecipe(glassrun.Recipe):
    """Two convolutions that keep the picture's size."""

    def build(self):
        return PixelNet(self.data)
