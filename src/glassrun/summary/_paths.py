"""Turns tags into folder names that stay inside the log directory on every system."""

import hashlib
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

# Separators, what Windows forbids, and a final dot or space, which also covers "..".
_UNSAFE = re.compile(r'[%/\\:*?"<>|\x00-\x1f]|[. ]$')


def folder_name(text: str) -> str:
    """One path component. Different texts get different names."""
    name = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02x}", text) or "%"
    encoded = name.encode(errors="replace")
    if len(encoded) <= 200:
        return name
    return f"{encoded[:180].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:16]}"


@lru_cache(maxsize=1 << 14)
def sub_run(name: str, inside: Path | None = None) -> str:
    """A relative path, in which slashes still nest. A full path within `inside` is honoured."""
    if inside is not None:
        with suppress(ValueError):
            name = Path(name).relative_to(inside).as_posix()
    return "/".join(folder_name(part) for part in name.split("/") if part not in ("", ".")) or "."
