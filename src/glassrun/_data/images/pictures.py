"""Pictures in any format that Pillow reads, as bytes in one that records hold."""

import functools
import io
import warnings
from pathlib import Path
from typing import Any

from glassrun._util.errors import GlassrunError
from glassrun.records._images import FORMATS, MAX_PIXELS

# Pillow only names these, or runs another program on them.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}


@functools.cache
def _formats() -> dict[str, str]:
    """By suffix."""
    from PIL import Image

    known = Image.registered_extensions().items()
    return {k: v for k, v in known if v in Image.OPEN.keys() - _NOT_DECODED or k == ".mpo"}


def _open(file: Any, formats: Any) -> Any:
    from PIL import Image

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            return Image.open(file, formats=formats)
        except (OSError, ValueError, Image.DecompressionBombError):
            return None


def is_picture(file: Path) -> bool:
    """By its suffix, or else by its first bytes, since downloads often have none."""
    if file.suffix.lower() in _formats():
        return True
    if not file.is_file() or (image := _open(file, ("JPEG", "PNG", "GIF", "WEBP"))) is None:
        return False
    image.close()
    return True


def read_picture(content: bytes) -> bytes:
    """The same bytes, or a PNG of them. What is no picture is left for decoding to refuse."""
    from PIL import ImageOps

    if _open(io.BytesIO(content), FORMATS) is not None:
        return content
    image = _open(io.BytesIO(content), sorted(set(_formats().values()) - {*FORMATS, "MPO"}))
    if image is None:
        return content
    if image.width * image.height > MAX_PIXELS:
        raise GlassrunError(f"is an image past the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    converted = io.BytesIO()
    try:
        image = ImageOps.exif_transpose(image)
        # TIFF holds the modes that PNG lacks, such as CMYK and floats.
        image.save(
            converted, "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
        )
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise GlassrunError(f"is a damaged image ({error}).") from None
    return converted.getvalue()


def as_bitmap(pixels: Any) -> bytes:
    """`[height, width, channels]` in the one uncompressed format that TensorFlow reads too."""
    from PIL import Image

    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(content, "BMP")
    return content.getvalue()
