"""JPEG and PNG features. Pillow loads on first use."""

import functools
import io
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from glassrun._util.cores import cores
from glassrun._util.errors import GlassrunError
from glassrun.records._column import Array
from glassrun.records._feature import Feature

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
MAX_PIXELS = 80_000_000
_MOST_THREADS, _BYTES_WORTH_A_THREAD = 8, 16 << 10
_ORIENTATION = 274  # the EXIF tag
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _open(data: bytes) -> Any:
    """Read only the header, and refuse a picture that would fill the memory."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        image = None
    except (OSError, ValueError):
        raise GlassrunError(f"is not an image: it starts with {data[:12]!r}.") from None
    if image is None or image.width * image.height > MAX_PIXELS:
        raise GlassrunError(f"is an image past the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    return image


def image_shape(data: bytes) -> tuple[int, int, int]:
    """The upright height and width, and 1 channel for grey or else 3."""
    image = _open(data)
    try:
        turned = image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
    except _DAMAGE as error:
        raise GlassrunError(f"is a damaged image ({error}).") from None
    height, width = image.size if turned else image.size[::-1]
    return height, width, 1 if image.mode[0] in "1LIF" and image.mode != "LAB" else 3


def decode_image(data: bytes, feature: Feature) -> Array:
    """[height, width, channels], upright, and fitted to the feature's shape."""
    from PIL import Image, ImageOps

    height, width, channels = feature.shape
    image = _open(data)
    try:
        if height and width:  # JPEG can skip detail that scaling would discard.
            image.draft(None, (2 * max(height, width),) * 2)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # Converting would clip these, not scale them.
            image = Image.fromarray(_eight_bits(np.asarray(image), image.format))
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if channels != 4:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if image.mode != (mode := _MODES[channels or 3]):
            image = image.convert(mode)
    except GlassrunError:
        raise
    except _DAMAGE as error:
        raise GlassrunError(f"is a damaged image ({error}).") from None
    size = (width or image.width, height or image.height)
    if size != image.size:
        image = ImageOps.fit(image, size) if feature.crop else image.resize(size)
    return np.array(image).reshape(size[1], size[0], -1)


def decode_images(encoded: Sequence[bytes], feature: Feature) -> Generator[Array]:
    """In order. Pillow lets go of the interpreter as it works, so large ones are worth threads."""
    threads = min(cores(), _MOST_THREADS, len(encoded))
    decode = functools.partial(decode_image, feature=feature)
    if threads < 2 or sum(map(len, encoded)) < _BYTES_WORTH_A_THREAD * len(encoded):
        yield from map(decode, encoded)
        return
    with ThreadPoolExecutor(threads) as pool:  # One that was kept would not survive a fork.
        yield from pool.map(decode, encoded)


def _eight_bits(pixels: Array, stored_as: str) -> Array:
    """Floats run from 0 to 1, and 16 bits to 65,535. Other integers have no agreed white."""
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        return (pixels * 255).round().astype(np.uint8)
    if pixels.dtype.kind == "u" or (pixels.dtype.kind == "i" and stored_as != "TIFF"):
        return (pixels >> 8).astype(np.uint8)
    raise GlassrunError(
        f"is a {stored_as} image of {pixels.dtype.name} from {pixels.min():g} to {pixels.max():g}, "
        "with no known scale. Save it as uint8, uint16, or floats from 0 to 1."
    )


def encode_image(value: Any) -> bytes:
    """Encoded bytes stay as they are; pixels become a PNG."""
    from PIL import Image

    if isinstance(value, bytes):
        _open(value)
        return value
    if not isinstance(value, Image.Image):
        pixels = np.asarray(value)
        if pixels.ndim == 3 and pixels.shape[2] == 1:
            pixels = pixels[:, :, 0]
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            raise GlassrunError(
                "should be an image's encoded bytes, or uint8 of shape [height, width, channels], "
                f"but is {pixels.dtype} of shape {pixels.shape}."
            )
        value = Image.fromarray(pixels)
    encoded = io.BytesIO()
    value.save(encoded, "PNG")
    return encoded.getvalue()
