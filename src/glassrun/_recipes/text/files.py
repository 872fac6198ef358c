"""Finds a user's text files, and tells their splits from their names."""

import logging
import re
from pathlib import Path

from glassrun import GlassrunError, find_splits

log = logging.getLogger("glassrun")

_NOTES = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?", re.IGNORECASE)


def find_files(source: Path) -> list[Path]:
    """A file, the visible files under a folder, or those that a pattern matches."""
    if source.is_file():
        return [source]
    if source.is_dir():
        inside = (path.relative_to(source) for path in source.rglob("*"))
        found = [source / path for path in inside if not any(p[0] == "." for p in path.parts)]
    else:
        found = list(Path(source.anchor).glob(str(source.relative_to(source.anchor))))
    if files := sorted(filter(Path.is_file, found)):
        return files
    raise GlassrunError(f"Found no file at {source}. Name a file, a folder or a pattern.")


def files_by_split(
    source: Path, eval_source: Path | None, test_source: Path | None
) -> dict[str, list[Path]]:
    """Files go by their names if one of them is named for training, or else by their flags."""
    files = find_files(source)
    named = find_splits(files)
    splits = {split: paths for split, paths in named.items() if split}
    unnamed = [path for path in named.get(None, ()) if not _NOTES.fullmatch(path.name)]
    splits["train"] = sorted([*splits["train"], *unnamed])
    for split, given in (("eval", eval_source), ("test", test_source)):
        if given is not None:
            splits[split] = find_files(given)
            held_out = {path.resolve() for path in splits[split]}
            rest = [path for path in splits["train"] if path.resolve() not in held_out]
            splits["train"] = rest or splits["train"]
    for split, paths in splits.items() if len(files) > 1 else ():
        more = f" and {len(paths) - 6:,} more" * (len(paths) > 6)
        log.info(f"The split {split!r} is read from {', '.join(map(str, paths[:6]))}{more}.")
    return splits
