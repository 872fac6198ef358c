"""What a check found, as data and as text."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """Something that is believed wrong. `name` is the check's, by which it can be waived."""

    name: str
    level: Level
    message: str

    def __str__(self) -> str:
        return f"{self.level} [{self.name}]: {self.message}"


@dataclass(repr=False)
class Report:
    """`passed` names the checks that found nothing, and `not_run` says why the others did not."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    waived: list[Finding] = field(default_factory=list)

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
        found, passed = len(self.findings), len(self.passed)
        return (
            f"{found or 'No'} finding{'s' * (found != 1)}. "
            f"{passed} check{'s' * (passed != 1)} passed, and {len(self.not_run)} did not run."
        )
