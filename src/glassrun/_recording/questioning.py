"""Sets up the watching of a questioned script, once it has imported PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from glassrun._recording.checking import CheckedScript
from glassrun._recording.counters import Counters
from glassrun._recording.driver import Driver
from glassrun._recording.question import Question
from glassrun._recording.rehearsal.taping import Taper
from glassrun._recording.replay.course import Course
from glassrun._recording.replay.program import RecordedProgram
from glassrun._recording.replay.together import Gather, SharedProgram
from glassrun._recording.script import Script
from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches


def prepare(
    script: Script, question: Question, patches: Patches, counters: Counters, gather: Gather
) -> Callable[[], Any]:
    """Gives the function that makes the subject of the jobs, after the script's first step."""
    driver = Driver(script, patches)
    if question.is_check:
        checked = CheckedScript(driver, patches)
        return lambda: checked
    if not question.is_recorded:
        return lambda: _refuse(script)
    torch.set_num_threads(question.threads or torch.get_num_threads())
    course, taper = Course(driver, question, counters), Taper(driver)
    driver.updates_in = course.updates_in
    taper.is_on = not question.stop_at  # The debugger needs the tracing for itself.
    driver.listen(taper)
    if question.processes > 1:
        return lambda: SharedProgram(driver, course, taper, question, gather)
    return lambda: RecordedProgram(driver, course, taper, question)


def _refuse(script: Script) -> None:
    raise GlassrunError(
        f"{script.name} has a loop of its own, and no glassrun.Trainer. Run it with `glassrun "
        "record`, and give that recording as --run-dir."
    )
