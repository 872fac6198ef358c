"""The image data sets. Each has the features `image` (uint8, channels last) and `label`."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from glassrun import (
    Classification,
    Feature,
    GlassrunError,
    Problem,
    download,
    read_archive,
    register_problem,
)
from glassrun._recipes.images.formats import Bytes, parse_cifar, parse_idx, read_whole


def _features(*shape: int) -> dict[str, Feature]:
    return {"image": Feature("uint8", shape), "label": Feature("int64")}


def _examples(images: Bytes, labels: Bytes) -> Iterator[dict[str, Any]]:
    for image, label in zip(images, labels.tolist(), strict=True):
        yield {"image": image, "label": label}


@register_problem("digits")
@dataclass(kw_only=True)
class Digits(Problem):
    """1,797 handwritten 8x8 digits from UCI, shipped with glassrun."""

    features = _features(8, 8, 1)
    kind = Classification("image", "label", 10)

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        packed = resources.files(__package__).joinpath("digits.csv.gz").read_bytes()
        rows = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.int64, delimiter=",")
        held_out = np.arange(len(rows)) % 5 == 0
        rows = rows[held_out if split == "eval" else ~held_out]
        # Stored pixels count from 0 to 16.
        images = (rows[:, :-1] * 255 // 16).astype(np.uint8).reshape(-1, 8, 8, 1)
        return _examples(images, rows[:, -1])


@dataclass(kw_only=True)
class PublishedImages(Problem):
    """A data set that is published as training files and test files."""

    source: Path | None = None
    """The published archive, or a folder with its files. Default: download it."""
    tmp_dir: Path | None = None
    """Where the download goes. Default: ~/.cache/glassrun."""
    holdout: int = 0
    """Use this many training images as the split eval, in place of the test set."""

    address: ClassVar[str]
    md5s: ClassVar[dict[str, str]]
    train_files: ClassVar[tuple[str, ...]]
    test_files: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        if self.holdout < 0:
            raise GlassrunError(f"--holdout counts images, so it cannot be {self.holdout}.")

    def parse(self, files: list[tuple[str, bytes]]) -> tuple[Bytes, Bytes]:
        """Images and labels, from the names and contents of a split's files."""
        raise NotImplementedError

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        if split == "eval" and not self.holdout:
            return _examples(*self.parse(self._read(self.test_files)))
        images, labels = self.parse(self._read(self.train_files))
        kept = len(labels) - self.holdout
        if kept < 1:
            raise GlassrunError(
                f"--holdout {self.holdout} leaves none of the {len(labels):,} training images."
            )
        part = slice(kept) if split == "train" else slice(kept, None)
        return _examples(images[part], labels[part])

    def _read(self, wanted: tuple[str, ...]) -> list[tuple[str, bytes]]:
        source = Path(self.source) if self.source else self._download()
        found: dict[str, tuple[str, bytes]] = {}
        for name, file in read_archive(source):
            path = source / name
            if (stem := _plain_name(path)) in wanted:
                content = read_whole(str(path), file)
                first_name, first_content = found.setdefault(stem, (str(path), content))
                if Path(first_name).name == path.name and first_content != content:
                    raise GlassrunError(
                        f"{first_name} and {path} differ, so {source} holds two data sets. "
                        "Give --source the folder of the one that you mean."
                    )
        if missing := [stem for stem in wanted if stem not in found]:
            raise GlassrunError(
                f"{source} lacks {', '.join(missing)}. Give --source the archive itself, or a "
                f"folder with the unpacked files of {self.name}; leave it out to download them."
            )
        return [found[stem] for stem in wanted]

    def _download(self) -> Path:
        # MNIST and Fashion-MNIST use the same file names, so each problem has its own folder.
        folder = Path(self.tmp_dir or Path.home() / ".cache" / "glassrun") / self.name
        paths = [
            download(self.address + name, folder, checksum=f"md5:{md5}")
            for name, md5 in self.md5s.items()
        ]
        return paths[0] if len(paths) == 1 else folder


def _plain_name(path: Path) -> str:
    """Without folder or packing. Some unpackers write `images.idx3` for `images-idx3`."""
    return path.name.removesuffix(".gz").removesuffix(".bin").replace(".idx", "-idx")


@register_problem("mnist", "image_mnist")
@dataclass(kw_only=True)
class Mnist(PublishedImages):
    """70,000 handwritten 28x28 digits (LeCun, Cortes and Burges)."""

    features = _features(28, 28, 1)
    kind = Classification("image", "label", 10)
    train_files = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
    test_files = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
    address = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    md5s: ClassVar = {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    }

    def parse(self, files: list[tuple[str, bytes]]) -> tuple[Bytes, Bytes]:
        images, labels = parse_idx(*files[0], (28, 28)), parse_idx(*files[1], ())
        if len(images) != len(labels):
            raise GlassrunError(
                f"{files[0][0]} holds {len(images):,} images, but {files[1][0]} holds "
                f"{len(labels):,} labels. They must come from the same data set."
            )
        return images[..., None], labels


@register_problem("fashion_mnist", "image_fashion_mnist")
@dataclass(kw_only=True)
class FashionMnist(Mnist):
    """70,000 grey 28x28 pictures of clothes (Xiao, Rasul and Vollgraf)."""

    kind = Classification(
        "image",
        "label",
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    )
    address = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    md5s: ClassVar = {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    }


@register_problem("cifar10", "image_cifar10")
@dataclass(kw_only=True)
class Cifar10(PublishedImages):
    """60,000 colour 32x32 photographs in 10 classes (Krizhevsky)."""

    features = _features(32, 32, 3)
    kind = Classification(
        "image",
        "label",
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    )
    train_files = tuple(f"data_batch_{number}" for number in range(1, 6))
    test_files = ("test_batch",)
    address = "https://www.cs.toronto.edu/~kriz/"
    md5s: ClassVar = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}

    def parse(self, files: list[tuple[str, bytes]]) -> tuple[Bytes, Bytes]:
        images, labels = zip(*(parse_cifar(*file) for file in files), strict=True)
        return np.concatenate(images), np.concatenate(labels)
