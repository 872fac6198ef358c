"""Tells UTF-16 and UTF-32 from a file's first bytes."""

import codecs


def wide_encoding(start: bytes) -> str | None:
    """None for UTF-8, and for anything else that spells ASCII in single bytes."""
    # UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Unmarked UTF-16 shows as zero bytes that keep to the odd places, or to the even ones.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(start) // 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
