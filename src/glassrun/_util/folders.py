"""Replaces or removes a folder of ours, and leaves in place whatever others have put into it."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from glassrun._util.errors import GlassrunError
from glassrun._util.files import TEMPORARY_SUFFIX, sync_directory

REPLACED = ".replaced"
OwnFiles = Callable[[Path], Collection[Path]]  # Lists what glassrun wrote into a folder.


def staging_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{TEMPORARY_SUFFIX}")


def files_in(folder: Path) -> list[str]:
    """At any depth, by their paths from `folder`."""
    files = filter(Path.is_file, folder.rglob("*"))
    return sorted(file.relative_to(folder).as_posix() for file in files)


def refuse_overwriting(folder: Path, new: Path, own: Collection[Path]) -> None:
    for path in (folder / name for name in files_in(new)):
        if path.exists() and path not in own:
            raise GlassrunError(f"glassrun did not write {path}, and needs that name. Move it.")


def swap(folder: Path, new: Path | None, own: OwnFiles, *, keep_as: Path | None = None) -> None:
    """Put the files of `new`, if any, in the place of our own. No reader finds half of either.

    The old ones are deleted, or become the folder `keep_as`.
    """
    recover(folder, own)
    if folder.exists():
        folder.rename(_replaced(folder))
    if new:
        try:
            new.rename(folder)
        except OSError:
            recover(folder, own)
            raise
        sync_directory(folder.parent)
    _finish(folder, own, keep_as)


def recover(folder: Path, own: OwnFiles) -> None:
    """Undo or finish a swap that a kill cut short."""
    if _replaced(folder).exists() and not folder.exists():
        _replaced(folder).rename(folder)
    _finish(folder, own, None)


def _replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}{REPLACED}")


def _finish(folder: Path, own: OwnFiles, keep_as: Path | None) -> None:
    old, doomed = _replaced(folder), folder.with_name(f".{folder.name}.old{TEMPORARY_SUFFIX}")
    shutil.rmtree(doomed, ignore_errors=True)
    if not old.exists():
        return
    if not old.is_symlink():
        _move_others(old, folder, set(own(old)))
    if keep_as:
        shutil.rmtree(keep_as, ignore_errors=True)
        keep_as.parent.mkdir(exist_ok=True)
        old.rename(keep_as)
    elif old.is_symlink():
        old.unlink()
    else:  # Half deleted, the folder may no longer say which files are ours.
        shutil.rmtree(old.rename(doomed), ignore_errors=True)


def _move_others(source: Path, target: Path, own: set[Path]) -> None:
    for entry in set(source.iterdir()) - own:
        place = target / entry.name
        is_shared = place.is_dir() or any(entry in file.parents for file in own)
        if entry.is_dir() and not entry.is_symlink() and is_shared:
            _move_others(entry, place, own)
        elif not place.exists():
            target.mkdir(parents=True, exist_ok=True)
            entry.rename(place)
