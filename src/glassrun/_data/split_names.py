"""The one finder of splits: tells them from the names of files, folders and arrays."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from glassrun._util.files import StrPath

P = TypeVar("P", bound=StrPath)
_WORD = re.compile(
    r"(?<![^\W\d_])(?:(?P<train>train(?:ing)?|^data_batch)"
    r"|(?P<eval>val(?:id(?:ation)?)?|(?:news)?dev|eval)"
    r"|(?P<test>(?:news|dev)?test(?:ing)?))(?:set)?(?![^\W\d_])",
    re.IGNORECASE,
)


def split_named_in(name: str) -> tuple[str | None, str]:
    """The last split that a name mentions, and the name without it: x_val gives eval and x."""
    for word in [*_WORD.finditer(name)][-1:]:
        return word.lastgroup, (name[: word.start()] + name[word.end() :]).strip("_-. ")
    return None, name


def find_splits(paths: Iterable[P]) -> dict[str | None, list[P]]:
    """Sort paths into the splits "train", "eval" and "test", by words such as train, val and dev.

    A word in the file's name counts first, and then one in its folders, except the folders that
    all the paths share. Paths that name no split are listed under None. If no path is named for
    training, all of them are listed under "train".
    """
    paths = list(paths)
    parts = [PurePath(path).parts for path in paths]
    levels = zip(*(one[:-1] for one in parts), strict=False)
    shared = len([*itertools.takewhile(lambda names: len(set(names)) == 1, levels)])
    found: dict[str | None, list[P]] = {}
    for path, names in zip(paths, parts, strict=True):
        named = (split_named_in(name)[0] for name in reversed(names[shared:]))
        found.setdefault(next(filter(None, named), None), []).append(path)
    return found if "train" in found else {"train": paths}


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without those that systems and editors leave."""
    hidden = re.compile(r"\.|~\$|(__MACOSX|Thumbs\.db|desktop\.ini|@eaDir)$", re.IGNORECASE)
    return sorted(path for path in folder.iterdir() if not hidden.match(path.name))
