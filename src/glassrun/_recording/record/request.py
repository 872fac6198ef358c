"""What the user has asked of `record`, and the way to answer."""

import sys
from contextlib import suppress
from dataclasses import dataclass

from glassrun._util.redaction import redacted


@dataclass(frozen=True, kw_only=True)
class Request:
    run_dir: str  # As the user wrote it
    folder: str  # The working directory, which the script may leave
    words: list[str]
    earlier_gb: float
    entropy: int
    hash_seed: str
    has_own_hash_seed: bool
    is_launched: bool  # As one of several processes


def say(*lines: str) -> None:
    """Past the script's own logging and redirections."""
    with suppress(OSError, ValueError):
        for line in lines:
            print(redacted(f"glassrun: {line}"), file=sys.__stderr__, flush=True)
