"""Fetching pieces of files in a bucket, with all of a batch's requests under way at once."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from glassrun.records._column import Ints
from glassrun.records._files import File, filesystem

_PAGE_BYTES = 4 << 20
_CACHED_PAGES = 32
_DENSE = 4  # A page is fetched whole once a batch wants this many records from it.

_Page = tuple[File, int]
_Range = tuple[File, int, int]
_pages: dict[_Page, bytes] = {}  # All datasets of a process share it.


def read_remote(
    files: Sequence[File], offsets: Ints, sizes: Ints, places: Ints, out: memoryview
) -> None:
    """Scattered records are fetched singly, and dense ones by the page, which is kept."""
    wanted = list(zip(files, offsets.tolist(), (offsets + sizes).tolist(), strict=True))
    demand = Counter((file, start // _PAGE_BYTES) for file, start, _ in wanted)
    pages = dict(_pages)
    dense = [page for page, count in demand.items() if count >= _DENSE and page not in pages]
    pages |= dict.fromkeys(dense, b"")
    singles = [one for one in wanted if not all(page in pages for page in _pages_of(one))]
    whole = [(file, n * _PAGE_BYTES, min((n + 1) * _PAGE_BYTES, file.size)) for file, n in dense]
    fetched = _fetch([*whole, *singles])
    for page, one in zip(dense, whole, strict=True):
        pages[page] = _pages[page] = fetched[one]
    for stale in list(_pages)[:-_CACHED_PAGES]:
        _pages.pop(stale, None)

    for one, place in zip(wanted, places.tolist(), strict=True):
        _, start, end = one
        if (piece := fetched.get(one)) is None:
            piece = b"".join(
                pages[file, n][max(0, start - n * _PAGE_BYTES) : end - n * _PAGE_BYTES]
                for file, n in _pages_of(one)
            )
        out[place : place + end - start] = piece.ljust(end - start, b"\0")


def _pages_of(wanted: _Range) -> list[_Page]:
    file, start, end = wanted
    return [(file, n) for n in range(start // _PAGE_BYTES, (end - 1) // _PAGE_BYTES + 1)]


def _fetch(ranges: list[_Range]) -> dict[_Range, bytes]:
    by_system, fetched = defaultdict(list), {}
    for one in dict.fromkeys(ranges):
        system, name = filesystem(one[0].path, one[0].options)
        by_system[system].append((one, name, *one[1:]))
    for system, requests in by_system.items():
        asked, names, starts, ends = map(list, zip(*requests, strict=True))
        pieces = system.cat_ranges(names, starts, ends, on_error="return")
        for one, piece in zip(asked, pieces, strict=True):
            if isinstance(piece, Exception):
                raise OSError(f"Cannot read {one[0].path}: {piece}") from piece
            fetched[one] = piece
    return fetched
