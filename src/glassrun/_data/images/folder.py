"""Folders of images, and the problem `image_folder`."""

import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._data.added import ADDED
from glassrun._data.columns import first_few
from glassrun._data.images.pictures import as_bitmap, is_picture, read_picture
from glassrun._data.kinds import Batch, Unlabelled
from glassrun._data.labelled import Classification
from glassrun._data.origins import Origins, named_from
from glassrun._data.split_names import split_named_in, visible
from glassrun._data.splits import OwnData
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun.records import Feature
from glassrun.records._images import decode_image, image_shape

Shape = tuple[int, int, int]
_UNREAD_SUFFIXES = (
    ".heic",
    ".heif",
    ".jxl",
    ".svg",
    ".eps",
    ".dcm",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
)
_DARK = 16
_THUMBNAIL = Feature("uint8", (8, 8, 3), encoding="image", crop=False)
_LARGEST_KEPT, _LARGEST_UNCOMPRESSED = 128, 256


class ImageFolder:
    """One image, or all in and below a folder. `others` are the files that are not images."""

    def __init__(self, path: Path) -> None:
        found = list(_walk(path, frozenset()))
        self.files = [*filter(is_picture, found)]
        self.others = sorted(set(found) - set(self.files))

    def report_others(self) -> None:
        if unread := [file for file in self.others if file.suffix.lower() in _UNREAD_SUFFIXES]:
            warn(
                f"Left out the pictures in a format that is not read ({len(unread):,}), first "
                f"{unread[0]}. Save them as JPEG or PNG."
            )
        if others := sorted(set(self.others) - set(unread)):
            log.info(f"Left out the files that are no images ({len(others):,}), first {others[0]}.")

    def batches(self, features: Mapping[str, Feature]) -> Iterator[Batch]:
        ((name, feature),) = features.items()
        for first in range(0, len(self.files), 64):
            files = self.files[first : first + 64]
            yield {name: np.stack([_read(file, decode_image, feature) for file in files])}


def _walk(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:  # Links may form a loop.
        for entry in visible(path):
            yield from _walk(entry, above | {path.resolve()})


def _read(file: Path, reader: Any, *arguments: Any) -> Any:
    try:
        return reader(read_picture(file.read_bytes()), *arguments)
    except GlassrunError as error:
        raise GlassrunError(f"{file} {error}") from None


def image_feature(shapes: Iterable[Shape], side: int | None, most: int) -> Feature:
    """Small images of one size stay as they are; any others are scaled to a square, whole."""
    heights, widths, channels = zip(*shapes, strict=True)
    for name, pixels in (("image_size", side), ("max_image_size", most)):
        if pixels is not None and not 0 < pixels <= 4096:
            raise GlassrunError(f"{option(name)} is from 1 to 4096 pixels, not {pixels}.")
    size = heights[0], widths[0]
    if side or len({*zip(heights, widths, strict=True)}) > 1 or max(size) > _LARGEST_KEPT:
        size = (side or min(most, statistics.median_low(map(min, heights, widths))),) * 2
        log.info(f"Images are fitted to {size[0]} x {size[1]} (see {option('image_size')}).")
    return Feature("uint8", (*size, max(channels)), encoding="image", crop=False)


@dataclass(kw_only=True)
class ImageFolderProblem(OwnData):
    """Your own images, in a folder for each class, perhaps under train/ and val/.

    They are fitted to `image_size`.
    """

    image_size: int | None = None
    """The side of the square that pictures are fitted to. Default: that of a typical one."""
    max_image_size: int = field(default=224, metadata=ADDED)
    """The most that the default side may be."""
    skip_bad: bool = False
    """Leave damaged pictures out, with a warning."""

    name = "image_folder"

    def prepare(self, assets: Path) -> None:
        source = Path(self.source)
        folders = [path for path in visible(source) if path.is_dir()] if source.is_dir() else []
        # A class may be called "train", too, but then not all of its neighbours name splits.
        are_splits = all(split_named_in(folder.name)[0] for folder in folders)
        self._shapes: dict[Path, Shape] = {}
        self._thumbnails: dict[Path, Any] = {}
        paths = self._split_paths(folders if are_splits else ())
        self._files = {split: self._scan(path) for split, path in paths.items()}
        names = {name for _, name in self._files["train"]}
        for split, files in [*self._files.items()]:
            if "" not in names and not any(name for _, name in files):
                self._leave_out(split, self._files)
                continue
            for file, name in files:
                if name not in names:
                    raise GlassrunError(
                        f"{file}, of the split {split!r}, is in no class that has training images. "
                        f"To do without that split, give {option('source', str(paths['train']))}."
                    )
        self._classes = sorted(filter(None, names))
        if len(self._classes) == 1:
            raise GlassrunError(
                f"{paths['train']} has one class, {self._classes[0]!r}. Give the folder that "
                "holds a folder for each class, or for no labels, the one with the images."
            )
        shapes = (self._shapes[file] for file, _ in self._files["train"])
        pictures, labels = zip(*self._files["train"], strict=True)
        parts = (pictures[first : first + 256] for first in range(0, len(pictures), 256))
        self._hold_out(
            ({"image": np.stack([self._thumbnails[file] for file in part])} for part in parts),
            len(pictures),
            np.array(labels, object) if self._classes else None,
            are_classes=bool(self._classes),
        )
        self.features = {"image": image_feature(shapes, self.image_size, self.max_image_size)}
        if self._classes:
            self.features["label"] = Feature("int64")
            self.kind = Classification("image", "label", tuple(self._classes))
            count, shown = len(self._classes), first_few(self._classes)
            log.info(f"Classification into {count} classes ({shown}), one for each folder.")
        else:
            self.kind = Unlabelled("image")
            log.info("No label: the images are in no folders of classes.")

    def _scan(self, folder: Path) -> list[tuple[Path, str]]:
        """Each sound image with its class, which is "" where there are no classes."""
        found, files, faults = ImageFolder(folder), [], []
        has_classes = any(len(file.relative_to(folder).parts) > 1 for file in found.files)
        darkest, brightest, loose = 255, 0, []
        for file in found.files:
            if has_classes and file.parent == folder:
                loose.append(file)
                continue
            try:
                self._shapes[file] = _read(file, image_shape)
                # A cut file shows only when it is decoded.
                self._thumbnails[file] = pixels = _read(file, decode_image, _THUMBNAIL)
                darkest, brightest = min(darkest, pixels.min()), max(brightest, pixels.max())
            except GlassrunError as error:
                if not self.skip_bad:
                    raise GlassrunError(
                        f"{error} Remove it, or pass {option('skip_bad', True)}."
                    ) from None
                faults.append(error)
            else:
                name = file.relative_to(folder).parts[0] if has_classes else ""
                files.append((file, unicodedata.normalize("NFC", name)))
        if faults:
            warn(f"Skipped the bad images ({len(faults):,}), first: {faults[0]}")
        found.report_others()
        if not files:
            raise GlassrunError(f"{folder} holds no images.")
        if loose:
            warn(f"Left out the images that are in no class ({len(loose):,}), first {loose[0]}.")
        classes = {file.relative_to(folder).parts[0] for file, name in files if name}
        empty = [one.name for one in visible(folder) if one.is_dir() and one.name not in classes]
        if classes and empty:
            warn(f"These folders in {folder} hold no image, and are no class: {first_few(empty)}.")
        if brightest < _DARK:
            warn(
                f"The images in {folder} are all nearly black. Those of 16 bits are read with "
                "65,535 as white, so a sensor's 10 or 12 bits must first be scaled up to that."
            )
        if darkest == 255:
            warn(
                f"The images in {folder} are all white. Transparency is read as white, so "
                "white shapes need a ground of their own."
            )
        return files

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        files = self._files[self._origin(split)]
        positions = {name: position for position, name in enumerate(self._classes)}
        for number in self._numbers_in(split, len(files)):
            file, name = files[number]
            yield {"image": self._stored(file), **({"label": positions[name]} if name else {})}

    def _origins(self, split: str) -> Origins:
        files = self._files[origin := self._origin(split)]
        source = self._flagged_sources().get(origin, Path(self.source))
        names = [named_from(files[at][0], source) for at in self._numbers_in(split, len(files))]
        return Origins(size=len(names), files=names)

    def _stored(self, file: Path) -> bytes:
        """Fitted once and kept uncompressed, a photo is the same pixels at a tenth of the time."""
        content, shape = read_picture(file.read_bytes()), self.features["image"].shape
        if self._shapes[file][:2] == shape[:2] or (shape[0] or 0) > _LARGEST_UNCOMPRESSED:
            return content
        return as_bitmap(decode_image(content, self.features["image"]))
