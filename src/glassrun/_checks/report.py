"""What a check found, as data and as text."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """Something in the program that a check believes to be wrong."""

    name: str
    """The name of the check, which `waive` takes."""
    level: Level
    """`"error"` for a bug, and `"warning"` for something that may be deliberate."""
    message: str
    """What was seen, where, and how to mend it."""

    def __str__(self) -> str:
        return f"{self.level} [{self.name}]: {self.message}"


@dataclass(repr=False)
class Report:
    """What `check` found. Print it to read everything."""

    findings: list[Finding] = field(default_factory=list)
    """What is believed to be wrong, errors first."""
    notes: list[str] = field(default_factory=list)
    """Remarks that are no findings."""
    passed: list[str] = field(default_factory=list)
    """The names of the checks that ran and found nothing."""
    not_run: dict[str, str] = field(default_factory=dict)
    """For each check that did not run, the reason."""
    waived: list[Finding] = field(default_factory=list)
    """The findings that `waive` set aside."""

    def __repr__(self) -> str:
        reasons: dict[str, list[str]] = {}
        for name, reason in self.not_run.items():
            reasons.setdefault(reason, []).append(name)
        paragraphs = [
            *map(str, self.findings),
            *(f"waived [{one.name}]: {one.message}" for one in self.waived),
            *(f"note: {note}" for note in self.notes),
            *([f"passed: {', '.join(self.passed)}"] if self.passed else []),
            *(f"not run: {', '.join(names)} ({reason})" for reason, names in reasons.items()),
            self.summary,
        ]
        breaks: Any = {"break_on_hyphens": False, "break_long_words": False}
        return "\n".join(textwrap.fill(p, 96, subsequent_indent="  ", **breaks) for p in paragraphs)

    @property
    def summary(self) -> str:
        """One line that counts the findings and the checks."""
        found, passed = len(self.findings), len(self.passed)
        return (
            f"{found or 'No'} finding{'s' * (found != 1)}. "
            f"{passed} check{'s' * (passed != 1)} passed, and {len(self.not_run)} did not run."
        )


class NotRun(Exception):
    """The check does not apply, or cannot be made. The message says why."""
