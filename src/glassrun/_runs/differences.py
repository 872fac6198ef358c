"""The settings in which runs differ."""

from collections.abc import Mapping
from typing import Any

from glassrun._runs.checkpoints import redacted_config
from glassrun._util.settings import flattened

# These say where a run is and how it was started, which is no part of what it computes.
_INCIDENTAL = (
    "data_dir",
    "options.",
    "trainer.resume",
    "trainer.check",
    "definition.command",
    "format",
    "recording.",
    "default_checkpoint",
)
DATA_DIGESTS = ("data.sample", "data.fingerprint", "rows")
RESUME = "resume"  # Its step and what it lost, if a replay has gone past it without the break
_REASONS = {
    DATA_DIGESTS: "the data holds other rows",
    ("model.", "code.model"): "the model has changed",
    ("code.loss",): "the code of the loss has changed",
    ("code.script", "code.revision"): "the script or its revision has changed",
    ("versions.",): "the libraries have other versions",
    ("threads",): "there is another number of threads",
    ("device",): "this is other hardware",
    ("optimizers",): "the optimizer is of another kind",
    ("processes",): "there is another number of processes",
    ("trainer.parallel",): "the shards have been joined, which rounds differently",
}


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `run.json` by dotted names, without what is incidental."""
    kept = (
        one
        for one in flattened(redacted_config(config)).items()
        if not one[0].startswith(_INCIDENTAL)
    )
    return {name.removeprefix("definition."): value for name, value in kept}


def differences(*configs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all, with its value in each."""
    if not all("definition" in one for one in configs):  # Release 0.1 recorded none.
        configs = tuple({k: v for k, v in one.items() if k != "definition"} for one in configs)
    flats = [flat_settings(one) for one in configs]
    names = dict.fromkeys(name for flat in flats for name in flat)
    values = {name: [flat.get(name) for flat in flats] for name in names}
    # A digest covers as many rows as time allowed, and tells nothing beside one of more or fewer.
    if len({str(one).partition(":")[0] for one in values.get("rows", ()) if one}) > 1:
        del values["rows"]
    return {name: each for name, each in values.items() if any(v != each[0] for v in each)}


def reasons_to_differ(changed: Mapping[str, Any]) -> str:
    """Why steps may come out otherwise than they did, given the changed settings."""
    reasons = [why for names, why in _REASONS.items() if any(k.startswith(names) for k in changed)]
    if "arguments" in changed:
        reasons.append(f"the script has other arguments (they were {changed['arguments'][0]!r})")
    reasons += [f"the hook {name[6:]!r} is gone" for name in changed if name.startswith("hooks.")]
    since = [f"Since then, {'; '.join(reasons)}."] if reasons else []
    if RESUME in changed:
        return " ".join([_break_at(*changed[RESUME]), *since])
    if since:
        return since[0]
    return (
        "No recorded setting explains that. Look for changed code or rows, randomness that no seed "
        "controls, or, with a glassrun.Trainer, state that has no state_dict or a loop over "
        "iterate() that changes the model."
    )


def _break_at(after: int, lost: list[str]) -> str:
    loss = f", and lost {' and '.join(dict.fromkeys(lost))}" if lost else ""
    return (
        f"The script resumed after step {after}{loss}, while this replay went on without a break. "
        f"From step {after + 2} on, a replay follows the resumed script if its snapshots fit."
    )
