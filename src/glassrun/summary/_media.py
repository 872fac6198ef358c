"""Images, figures, video and audio."""

import io
import math
import sys
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrun._util.errors import import_extra
from glassrun.summary import _protos
from glassrun.summary._values import Array, Call, Encode

_CHANNELS = (1, 2, 3, 4)  # Grey or RGB, each with or without alpha.
_LAYOUTS = ("HW", "CHW", "HWC", "NCHW", "NHWC", "NHW")


def image(call: Call, images: Any, dataformats: str) -> Encode:
    batch = as_nhwc(call, call.array(images), dataformats)
    return lambda: _message(call.tag, picture(tile(pixels(call, batch), 8)))


def image_with_boxes(
    call: Call, images: Any, boxes: Any, rescale: float, dataformats: str, labels: Any
) -> Encode:
    images, boxes = call.arrays(images, boxes)
    batch = as_nhwc(call, images, dataformats)
    if boxes.size and (boxes.ndim != 2 or boxes.shape[1] < 4):
        raise call.error(f"expected boxes of shape [boxes, 4] as xyxy, found {boxes.shape}.")
    if not 1 <= min(batch.shape[1:3]) * rescale < math.inf:
        raise call.error(f"rescale={rescale} leaves no picture.")
    names = (
        [labels] if isinstance(labels, str) else [] if labels is None else list(map(str, labels))
    )
    if labels is not None and len(names) != len(boxes):
        call.warn_once("labels", f"{len(names)} labels for {len(boxes)} boxes; none is drawn.")
        names = []

    def encode() -> bytes:
        from PIL import Image

        canvas = picture(tile(pixels(call, batch), 8))
        for box, name in zip(boxes.tolist(), names or [""] * len(boxes), strict=True):
            _draw_box(canvas, box[:4], name)
        size = (int(canvas.width * rescale), int(canvas.height * rescale))
        return _message(call.tag, canvas.resize(size, Image.Resampling.LANCZOS))

    return encode


def _draw_box(canvas: Any, box: list[float], label: str) -> None:
    from PIL import ImageDraw

    if not all(map(math.isfinite, box)):
        return
    left, top, right, bottom = box
    pen = ImageDraw.Draw(canvas)
    corners = [(left, top), (left, bottom), (right, bottom), (right, top)]
    pen.line([*corners, corners[0]], fill="red", width=2)
    if label:
        x0, y0, x1, y1 = pen.getfont().getbbox(label)
        margin = math.ceil((y1 - y0) / 20)
        label_top = bottom - (y1 - y0) - margin
        pen.rectangle((left, label_top - margin, left + x1 - x0, bottom), fill="red")
        pen.text((left + margin, label_top), label, fill="black")


def render_figures(call: Call, figures: Any, close: bool) -> Array:
    """Matplotlib figures as [figures, height, width, 3]; smaller ones are padded with white."""
    agg = import_extra("matplotlib.backends.backend_agg", "plot")
    figures = figures if isinstance(figures, Sequence) else [figures]
    if not figures or not all(hasattr(figure, "set_canvas") for figure in figures):
        raise call.error(f"expected a matplotlib Figure or a list of them, found {figures!r:.60}.")
    frames = []
    for figure in figures:
        own_canvas, canvas = figure.canvas, agg.FigureCanvasAgg(figure)
        canvas.draw()
        frames.append(np.array(canvas.buffer_rgba())[..., :3])
        figure.set_canvas(own_canvas)
        if close and "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(figure)
    size = np.max([frame.shape for frame in frames], axis=0)
    batch = np.full((len(frames), *size), 255, np.uint8)
    for padded, frame in zip(batch, frames, strict=True):
        padded[: frame.shape[0], : frame.shape[1]] = frame
    return batch


def video(call: Call, videos: Any, fps: float) -> Encode:
    array = call.array(videos)
    if array.ndim != 5 or array.shape[2] not in _CHANNELS or not array.size:
        raise call.error(
            f"expected [videos, time, channels, height, width], found shape {array.shape}."
        )
    if not 0 < fps < math.inf:
        raise call.error(f"fps must be positive, found {fps}.")

    def encode() -> bytes:
        # The grid has a power of two of cells, and is square or twice as wide as high.
        cells = 1 << (len(array) - 1).bit_length()
        rows = 1 << (len(array).bit_length() - 1) // 2
        clips = pixels(call, array.transpose(1, 0, 3, 4, 2))
        first, *rest = (picture(tile(frame, cells // rows, rows)) for frame in clips)
        # A GIF counts in hundredths of a second, and browsers slow down anything under two.
        duration = min(max(20, round(100 / fps) * 10), 600_000)
        options = {"save_all": True, "append_images": rest, "duration": duration, "loop": 0}
        return _message(call.tag, first, format="GIF", **options)

    return encode


def audio(call: Call, sound: Any, sample_rate: int) -> Encode:
    array = call.array(sound)
    frames = np.atleast_2d(array.squeeze())
    if frames.ndim != 2 or not array.size or min(frames.shape) > 8:
        raise call.error(
            "expected [frames], [channels, frames] or [frames, channels] with up to 8 channels, "
            f"found shape {array.shape}."
        )
    if not 1 <= sample_rate < 2**24:
        raise call.error(f"expected a sample_rate in hertz, found {sample_rate}.")
    frames = frames.T if frames.shape[0] < frames.shape[1] else frames

    def encode() -> bytes:
        samples = frames.astype(np.promote_types(frames.dtype, np.float32))
        if not np.abs(samples).max() <= 1:
            call.warn_once("range", "samples outside [-1, 1] are clipped.")
            samples = np.nan_to_num(samples).clip(-1, 1)
        buffer = io.BytesIO()
        with wave.open(buffer, "wb") as file:
            file.setparams((frames.shape[1], 2, sample_rate, len(frames), "NONE", ""))
            file.writeframes((samples * 32767).astype(np.int16).tobytes())
        fields = {
            "sample_rate": sample_rate,
            "num_channels": frames.shape[1],
            "length_frames": len(frames),
            "encoded_audio_string": buffer.getvalue(),
            "content_type": "audio/wav",
        }
        return _protos.summary({"tag": call.tag, "audio": fields})

    return encode


def as_nhwc(call: Call, array: Array, dataformats: str) -> Array:
    """A view of `array` as [images, height, width, channels]."""
    layout = dataformats.upper()
    if len(set(layout)) < len(layout) or not set("HW") <= set(layout) <= set("NCHW"):
        raise call.error(f"dataformats={dataformats!r} is not a layout such as 'CHW' or 'NHWC'.")
    if not array.size:
        raise call.error(f"the image is empty: its shape is {array.shape}.")
    if not _fits(array, layout):
        fitting = [other for other in _LAYOUTS if _fits(array, other)]
        hint = f"Try dataformats={fitting[0]!r}." if fitting else "An image has 1 to 4 channels."
        raise call.error(f"shape {array.shape} does not fit dataformats={dataformats!r}. {hint}")
    missing = "".join(axis for axis in "NC" if axis not in layout)
    array = array.reshape(array.shape + (1,) * len(missing))
    return array.transpose([(layout + missing).index(axis) for axis in "NHWC"])


def _fits(array: Array, layout: str) -> bool:
    sizes = dict(zip(layout, array.shape, strict=False))
    return array.ndim == len(layout) and sizes.get("C", 1) in _CHANNELS


def pixels(call: Call, array: Array) -> Array:
    """uint8 stays as it is; any other type is read as 0 to 1."""
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    # Resampling overshoots by a rounding error, which is not worth a warning.
    if not -1e-3 <= low <= high <= 1.001:
        call.warn_once(
            "range",
            f"pixels run from {low:g} to {high:g}, and are clipped to [0, 1]. "
            "Scale them, or pass uint8 for 0 to 255.",
        )
        array = np.nan_to_num(array).clip(0, 1)
    return np.asarray((array.astype(np.float32) * 255).clip(0, 255), dtype=np.uint8)


def tile(batch: Array, columns: int, rows: int | None = None) -> Array:
    """[images, height, width, channels] as one picture, with unused cells black."""
    count, height, width, channels = batch.shape
    if rows is None:
        columns, rows = min(columns, count), math.ceil(count / columns)
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    cells[:count] = batch
    grid = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return grid.reshape(rows * height, columns * width, channels)


def picture(grid: Array) -> Any:
    from PIL import Image

    return Image.fromarray(grid.repeat(3, axis=2) if grid.shape[2] == 1 else grid)


def _message(tag: str, canvas: Any, format: str = "PNG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    canvas.save(buffer, format, compress_level=2, **options)
    fields = {
        "height": canvas.height,
        "width": canvas.width,
        "colorspace": len(canvas.getbands()),
        "encoded_image_string": buffer.getvalue(),
    }
    return _protos.summary({"tag": tag, "image": fields})
