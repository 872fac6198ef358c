"""The command `rewind`: steps taken again, with all that the user's code prints in them."""

from dataclasses import dataclass
from types import FrameType

from glassrun._core.program import Taken, ask
from glassrun._probes.tracing import is_users
from glassrun._runs.past import journal_of
from glassrun._runs.recorded import examples_of_step
from glassrun._runs.store import Store
from glassrun._util.stops import debug, when_reached
from glassrun.debug._commands import with_script
from glassrun.debug._replay import Replay, Subject, can_rebuild, checked_step, replaying, store_of
from glassrun.debug._shown import Result, first_few


@dataclass(kw_only=True, eq=False, repr=False)
class Retaken(Result):
    """The lists have an entry for each step. `exact` is None if that is not known."""

    steps: list[int]
    losses: list[float]
    gradient_norms: list[float]
    examples: list[list[int] | None]
    exact: bool | None
    start: int = 0  # The step of the snapshot that the replay began with
    notes: list[str]

    def _lines(self) -> list[str]:
        lines = []
        for step, loss, norm, examples in zip(
            self.steps, self.losses, self.gradient_norms, self.examples, strict=True
        ):
            numbers = f", examples {first_few(examples, 6)}" if examples else ""
            lines.append(f"Step {step}: loss {loss:.6g}, gradient norm {norm:.6g}{numbers}.")
        verdicts = {True: ["The replay is exact."], False: ["The replay is not exact."], None: []}
        began = [f"It began with the state after step {self.start}."] * bool(self.start)
        verdict = " ".join(verdicts[self.exact] + began)
        return lines + "\n".join(filter(None, [verdict, *self.notes])).splitlines()


def retake(run: Subject, step: int, count: int, debugger: bool) -> Retaken:
    store = store_of(run)
    journal = journal_of(store)
    first = checked_step(store, len(journal), step)
    steps = list(range(first, min(len(journal), first + count - 1) + 1))
    if not can_rebuild(run):
        flags = ["--step", step, *(["--steps", count] if count > 1 else [])]
        found = _as_recorded(
            store, steps, with_script(store, "To take them again", "rewind", *flags)
        )
    else:
        found = ask(run, _retake, steps, debugger)
    found.notes += [f"The run ends with step {len(journal)}."] * (len(steps) < count)
    return found


def _as_recorded(store: Store, steps: list[int], advice: str) -> Retaken:
    entries = journal_of(store)[steps[0] - 1 : steps[-1]]
    return Retaken(
        steps=steps,
        losses=entries["loss"].tolist(),
        gradient_norms=entries["gradient_norm"].tolist(),
        examples=[examples_of_step(store.path, step) for step in steps],
        exact=None,
        notes=[f"These are the journal's figures. {advice}"],
    )


def _retake(run: Subject, steps: list[int], debugger: bool) -> Retaken:
    with replaying(run, quietly=True) as replay:
        if (taken := replay.program.perform(steps[0], steps[-1], debugger)) is None:
            taken = _one_by_one(replay, steps, debugger)
        else:
            replay.note(taken)
    by_step = {one.number: one for one in taken}
    return Retaken(
        steps=steps,
        losses=[float(by_step[n].result.loss) for n in steps],
        gradient_norms=[float(by_step[n].result.gradient_norm) for n in steps],
        examples=[by_step[n].examples for n in steps],
        exact=replay.fidelity.exact,
        start=by_step[steps[0]].start,
        notes=replay.notes,
    )


def _one_by_one(replay: Replay, steps: list[int], debugger: bool) -> list[Taken]:
    def is_the_users(frame: FrameType) -> bool:
        return frame.f_code.co_name != "<module>" and is_users(frame.f_code.co_filename)

    replay.seek(steps[0] - 1)
    taken = []
    for number in steps:
        batch = replay.batch()
        if debugger and number == steps[0]:
            when_reached(is_the_users, lambda frame: True, debug)
        examples = None if batch.examples is None else batch.examples.tolist()
        taken.append(Taken(number, replay.advance(), examples, replay.origin or 0))
    return taken
