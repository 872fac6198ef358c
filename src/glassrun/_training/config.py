"""A run's stored settings, and which of them may change when it resumes."""

import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from glassrun._data.readers.mixture import layout_of
from glassrun._data.readers.sampling import is_edited, rows_digest
from glassrun._runs.checkpoints import RUN_FORMAT, redacted_config
from glassrun._runs.definition import versions
from glassrun._runs.monitor import Monitor
from glassrun._training import definition
from glassrun._training.options import Options, assembly_of
from glassrun._training.program import TrainingProgram
from glassrun._util.errors import GlassrunError, log, option, warn
from glassrun._util.redaction import is_redacted
from glassrun._util.settings import AtResume, flattened, marked, plain_fields

Change = tuple[Any, Any]  # A setting as it was, and as it is.
_UNANNOUNCED = ("options.", "definition.", "format", "trainer.resume", "trainer.check")
_DIGESTS = ("data.fingerprint", "data.sample")
_DEFINING = ("problem", "model", "data", "optimizers")
_STEERED = ("trainer.", "definition.optimizer.", "definition.schedule")


def describe(
    options: Options, program: TrainingProgram, earlier: Mapping[str, Any]
) -> dict[str, Any]:
    """The content of `run.json`, as it will read back."""
    monitor, then = Monitor.parse(options.monitor, options.hooks), earlier.get("trainer")
    is_stored = then is not None and Monitor.parse(then["monitor"], then["hooks"]) == monitor
    monitor.check_direction(options.monitor, is_stored=is_stored)
    settings = {
        "hparams": options.hparams,
        "data": program.feed.settings(),
        "optimizers": [type(one).__name__ for one in program.train_state.optimizers.all],
        "trainer": {**plain_fields(options), "hooks": list(options.hooks)},
    }
    if layout := layout_of(program.feed.source):
        settings["mixture"] = layout.stored()
    assembly = assembly_of(options)
    source = program.feed.source if (stored := assembly.stored_rows()) is None else stored
    rows = program.engine.forward.processes.on_first(
        lambda: rows_digest(source, earlier.get("rows"))
    )
    config = {"format": RUN_FORMAT, **assembly.config(settings), "rows": rows}
    config["versions"] = versions()
    config["definition"] = definition.describe(program)
    as_stored: dict[str, Any] = json.loads(json.dumps(config, default=json_default))
    return redacted_config(as_stored)


def json_default(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():g}s"
    return value.tolist() if hasattr(value, "tolist") else str(value)


def check_resumable(
    options: Options, stored: Mapping[str, Any], current: Mapping[str, Any]
) -> None:
    """Refuse changed model or data settings, and announce the other changes."""
    before, now = flattened(redacted_config(stored)), flattened(current)
    # A setting that a later version adds is absent from `before`, and is no change.
    changed = {k: f"{k}: {before[k]!r} -> {v!r}" for k, v in now.items() if before.get(k, v) != v}
    for name in ("data.examples", "data.sample") if "mixture" in stored else ():
        changed.pop(name, None)  # Each source has these under its own name too.
    for digest in (name for name in changed if name.startswith(_DIGESTS)):
        changed[digest] += " (the examples, or their classes or vocabulary)"
    fixed = {f"trainer.{name}" for name in marked(Options, AtResume.FIXED)}
    fixed |= _defining_hparams(options, {name: (before[name], now[name]) for name in changed})
    for rows in (name for name in changed if name.partition(".")[0] == "rows"):
        # Arrays and record files have these. A dataset of the user's may hold a cache that fills.
        own = f" of {rows[5:]}" if rows[5:] else ""
        if now.keys() & {name + own for name in _DIGESTS} and is_edited(before[rows], now[rows]):
            fixed.add(rows)
            changed[rows] += " (the data holds other rows)"
    if refused := [v for k, v in changed.items() if k in fixed or k.split(".")[0] in _DEFINING]:
        raise GlassrunError(
            f"The run in {options.run_dir} cannot resume, because these settings have changed:\n  "
            + "\n  ".join(refused)
            + "\nChange them back, or choose a new run directory (warm_start takes the weights). "
            + f"To delete the run and start afresh, use {option('resume', 'restart')}."
        )
    # Only a warning, since a picture may decode a little differently on another machine.
    for rows in [name for name in changed if name.partition(".")[0] == "rows"]:
        del changed[rows]
        what = "The data" if rows == "rows" else f"The source {rows.partition('.')[2]!r}"
        warn(
            f"{what} holds other rows than it did when the run began. Training goes on with the "
            "rows as they are now."
        )
    if hidden := [k for k, v in now.items() if k.startswith("hparams.") and is_redacted(v)]:
        log.info(f"Secrets are not stored, so a change would go unseen: {', '.join(hidden)}.")
    for name, line in changed.items():
        if not name.startswith(_UNANNOUNCED):
            log.info(f"Changed {line}")


def _defining_hparams(options: Options, changes: Mapping[str, Change]) -> set[str]:
    """The changed hparams that neither their type nor a like change shows to only steer training.

    A like change is that of a setting that may change at a resume: between the same values, or in
    the same proportion, as when the steps are computed from the hparam `epochs`.
    """
    hparams = {k.partition(".")[2]: v for k, v in changes.items() if k.startswith("hparams.")}
    steered = [pair for k, v in changes.items() if k.startswith(_STEERED) for pair in _parts(v)]

    def is_seen(change: Change) -> bool:  # An hparam that is None stands for some default.
        return any(all(a in (b, None) for a, b in zip(change, one, strict=True)) for one in steered)

    seen = {name for name, change in hparams.items() if all(map(is_seen, _parts(change)))}
    # Twice the steps, which an hparam of their own explains, are no evidence for twice the noise.
    ratios = set(map(_ratio, steered)) - {_ratio(hparams[name]) for name in seen} - {None}
    seen |= {name for name, change in hparams.items() if _ratio(change) in ratios}
    seen -= assembly_of(options).hparams_marked(AtResume.FIXED)
    seen |= assembly_of(options).hparams_marked(AtResume.CHANGEABLE, AtResume.REPLAYED)
    return {f"hparams.{name}" for name in hparams.keys() - seen}


def _parts(change: Change) -> list[Change]:
    """Lists, such as Adam's betas, are compared item by item."""
    old, new = change
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [(a, b) for a, b in zip(old, new, strict=True) if a != b]
    return [change]


def _ratio(change: Change) -> str | None:
    """To three digits, since a number of steps is rounded."""
    is_scaled = all(type(value) in (int, float) and value for value in change)
    return f"{change[1] / change[0]:.3g}" if is_scaled else None
