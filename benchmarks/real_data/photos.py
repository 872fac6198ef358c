"""An epoch of real photos with random crops and flips, against a DataLoader with Pillow.

python benchmarks/real_data/photos.py FOLDER    # with a folder for each class

Both scale the shorter side to 256 pixels, crop 224 at random, mirror half, and give uint8 batches
of 32. The DataLoader has a worker for each core. datagen's time is given apart, since it runs once.
"""

import logging
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import glassrun
from glassrun._recipes.images import augment
from glassrun._util.cores import cores

SIDE, CROP, BATCH, TURNS = 256, 224, 32, 5


class Folder(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.files = sorted(Path(folder).glob("*/*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        image = Image.open(self.files[number]).convert("RGB")
        size = [round(side * SIDE / min(image.size)) for side in image.size]
        left, top = (random.randint(0, side - CROP) for side in size)
        image = image.resize(size, Image.BILINEAR).crop((left, top, left + CROP, top + CROP))
        image = image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
        return {"image": torch.from_numpy(np.array(image))}


def cropped_and_flipped(batch, context):
    images = augment.random_crop(batch["image"], context, (CROP, CROP), 0)
    return {"image": augment.alternating_flip(images, context)}


def rate(batches, count):
    start, seen = time.perf_counter(), 0
    while seen < count:
        seen += len(next(batches)["image"])
    return seen / (time.perf_counter() - start)


def main(folder, data_dir):
    start = time.perf_counter()
    records = glassrun.datagen("image_folder", data_dir, source=folder, image_size=SIDE)["train"]
    print(f"datagen: {time.perf_counter() - start:.1f} s")
    ours = iter(glassrun.InputReader(records, batch_size=BATCH, transform=cropped_and_flipped))
    options = {"shuffle": True, "num_workers": cores(), "persistent_workers": True}
    loader = torch.utils.data.DataLoader(photos := Folder(folder), BATCH, **options)
    # The loader ends with its epoch, so that its workers are idle in our turn.
    _, *turns = [
        (rate(ours, len(photos)), rate(iter(loader), len(photos))) for _ in range(1 + TURNS)
    ]
    fast, slow = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(a / b for a, b in turns)
    print(f"photos a second: {fast:,.0f}, DataLoader {slow:,.0f}, ratio {ratio:.2f}")


if __name__ == "__main__":
    logging.getLogger("glassrun").setLevel("WARNING")
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], temporary)
