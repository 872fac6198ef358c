"""Lists the files that a script makes. Its replay must not find them, or it would resume."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from glassrun._recording.harmless import note_created
from glassrun._util.patching import Patches

# More than this before the first step is data that was fetched or prepared, and worth having.
_MOST_EARLY_BYTES = 256 << 10
_CACHES = ("__pycache__", ".cache", "torchinductor_", ".triton")


class CreatedFiles:
    """Paths below the working directory are listed relative to it, so that the project may move."""

    def __init__(self, patches: Patches, folder: Path, words: Sequence[str]) -> None:
        named = (Path(os.path.normpath(folder / word.rpartition("=")[2])) for word in words[1:])
        self._folder, self._places = folder, [folder, *named]
        self._early: dict[Path, None] = {}
        self._listing: Path | None = None
        self._ours: list[Path] = []
        note_created(patches, self._note)

    def begin(self, listing: Path, ours: list[Path]) -> None:
        """From the first step on, every new file is listed, but for those below `ours`."""
        self._listing, self._ours = listing, [*ours, Path("/dev")]
        sizes = {
            path: _size(path)
            for path in self._early
            if path.parent not in self._early and any(_are_related(path, k) for k in self._places)
        }
        is_little = sum(sizes.values()) <= _MOST_EARLY_BYTES
        for path, size in sizes.items():
            if is_little or (path.is_dir() and size <= _MOST_EARLY_BYTES):
                self._note(str(path))

    def end(self) -> None:
        self._listing = None

    def _note(self, name: str) -> None:
        path = Path(name)
        shown = path.relative_to(self._folder) if path.is_relative_to(self._folder) else path
        if any(part.startswith(_CACHES) for part in shown.parts):
            return
        if self._listing is None:
            self._early[path] = None
        elif not (
            _is_temporary(path, self._listing) or any(_are_related(path, k) for k in self._ours)
        ):
            with suppress(OSError), self._listing.open("ab") as file:
                file.write(os.fsencode(shown) + b"\0")


def created_files(listing: Path) -> set[str]:
    names = listing.read_bytes().split(b"\0")[:-1] if listing.is_file() else ()
    return {str(Path(os.fsdecode(name)).absolute()) for name in names}


def _are_related(a: Path, b: Path) -> bool:
    return a.is_relative_to(b) or b.is_relative_to(a)


def _is_temporary(path: Path, listing: Path) -> bool:
    return path.parent == listing.parent and path.name.startswith(".")


def _size(path: Path) -> int:
    with suppress(OSError):
        return sum(one.stat().st_size for one in (path, *path.rglob("*")) if one.is_file())
    return 0
