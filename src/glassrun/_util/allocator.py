"""What glibc does with the memory of a large tensor that is freed, for the whole process."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def keep_freed_memory() -> None:
    """Keep a freed tensor's pages, so that the next step need not fault them in again."""
    _set({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """Give freed pages back at once, so that small, lasting tensors cannot pin large gaps."""
    _set({_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**17, _TRIM_THRESHOLD: 2**17})


def _set(options: dict[int, int]) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        for number, value in options.items():
            libc.mallopt(number, value)
