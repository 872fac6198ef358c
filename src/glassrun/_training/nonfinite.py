"""Replays a step whose loss or gradients were not finite, and says what went wrong."""

import math
from pathlib import Path

from glassrun._core.batch import Batch
from glassrun._core.metrics import Mean
from glassrun._data.readers.places import Places
from glassrun._probes.culprit import find_culprit
from glassrun._runs.tensor_files import file_chunks, pack
from glassrun._training.engine import Engine
from glassrun._training.gradients import Gradients
from glassrun._training.update import NotFinite
from glassrun._util.errors import GlassrunError, option
from glassrun._util.files import atomic_file

_MOST_RECORDS = 32


class NonFiniteError(GlassrunError):
    """Training stopped at a step whose loss, gradients or weights were not finite."""


def explain(engine: Engine, batch: Batch, data: object, to: Path) -> NonFiniteError:
    processes, number = engine.forward.processes, engine.state.number + 1
    passes: list[bool] = []

    def inspect(loss: Mean, gradients: Gradients) -> None:
        sound = math.isfinite(loss.total) and all(g.isfinite().all() for g in gradients.tensors)
        passes.append(sound)
        if processes.any([not sound])[0]:
            raise NotFinite(loss.total)

    with engine.rehearsal(batch, inspect) as replay:
        report = find_culprit(engine.state.model, batch.data, replay)
    own = f"-process{processes.rank}" * (processes.size > 1)
    lines = [report, *_records(batch, data), _save(batch, to / f"{number:08}{own}.safetensors")]
    reports = dict(enumerate(processes.gather(("\n".join(lines), bool(passes) and all(passes)))))
    shown = {rank: text for rank, (text, fine) in reports.items() if not fine} or {0: reports[0][0]}
    body = [f"Process {rank}: " * (processes.size > 1) + text for rank, text in shown.items()]
    where = f" in pass {len(passes)} of its update rule" * engine.settings.custom
    return NonFiniteError(
        f"Step {number} has a loss or gradient that is not finite{where}, and was not applied.\n"
        + "\n".join(body)
        + f"\nMend that cause, or pass over such steps with {option('nonfinite', 'skip')}. If the "
        "values grew step by step, lower the learning rate or set clip_norm."
    )


def _records(batch: Batch, data: object) -> list[str]:
    if batch.examples is None:
        return []
    shown = batch.examples[:_MOST_RECORDS].tolist()
    more = f" and {len(batch.examples) - len(shown)} more" * (len(batch.examples) > len(shown))
    lines = [f"The batch holds the examples {shown}{more}."]
    by_file: dict[tuple[str, str], list[int]] = {}
    for origin in filter(None, map(Places(data).of, shown)):
        by_file.setdefault((origin.file, origin.unit), []).append(origin.number)
    return lines + [
        f"  {file}" + f": {unit}s {numbers}" * bool(unit)
        for (file, unit), numbers in by_file.items()
    ]


def _save(batch: Batch, path: Path) -> str:
    try:
        path.parent.mkdir(exist_ok=True)
        with atomic_file(path) as file:
            file.writelines(file_chunks(pack({"batch": batch.data, "examples": batch.examples})))
    except (OSError, GlassrunError) as error:
        return f"The batch could not be saved: {error}"
    return f"The batch is saved in {path}, and running again replays the step."
