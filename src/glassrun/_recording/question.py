"""What the process of a questioned script is told before the script starts."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, kw_only=True)
class Question:
    words: list[str]
    run_dir: str | None = None
    device: str | None = None
    allow_programs: bool = False
    is_check: bool = False
    is_shown: bool = False  # The script's output, from its start

    # Of a recording
    is_recorded: bool = False
    is_launched: bool = False
    entropy: int = 0
    threads: int = 0
    rank: int = 0
    processes: int = 1
    hidden: set[str] = field(default_factory=set)  # The files that the script made
    advice: str = ""  # For when the script fails to start
    functions: set[str] = field(default_factory=set)  # Those that were running in its snapshots
    may_transplant: bool = True
    stop_at: tuple[str, int, str] | None = None  # The debugger's file, line and function in step 1


class Share(NamedTuple):
    """What a process passes to the others. It gets a list of all their contents back."""

    pickled: bytes


class Again(BaseException):
    """The script must be started again, with these changes to the question.

    It is no Exception, which a tool might take for a fault of the user's code.
    """

    def __init__(self, changes: dict[str, Any], notice: str = "") -> None:
        super().__init__(changes, notice)
        self.changes, self.notice = changes, notice
