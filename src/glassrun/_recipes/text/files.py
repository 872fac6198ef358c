"""Finds a user's text files, and tells their splits from their names."""

import logging
import os
import re
from pathlib import Path

from glassrun import GlassrunError

log = logging.getLogger("glassrun")

_SPLIT_WORDS = {
    "train": "train(ing)?",
    "eval": "val(id(ation)?)?|(news)?dev|eval",
    "test": "(news|dev)?test(ing)?",
}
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
    top = os.path.commonpath([path.parent for path in files])
    named = {path: _named_split(path.relative_to(top)) for path in files}
    splits = {"train": files}
    if "train" in named.values():
        splits = {}
        for path, split in named.items():
            if split or not _NOTES.fullmatch(path.name):
                splits.setdefault(split or "train", []).append(path)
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


def _named_split(path: Path) -> str | None:
    """The split that a word in a file's name, or else in a folder's, stands for."""
    for name in reversed(path.parts):
        for split, words in _SPLIT_WORDS.items():
            if re.search(f"(?<![a-z])({words})(set)?(?![a-z])", name.lower()):
                return split
    return None
