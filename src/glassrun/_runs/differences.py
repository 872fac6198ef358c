"""The settings in which runs differ."""

from collections.abc import Mapping
from typing import Any

# These say where a run is and how it was started, which is no part of what it computes.
_INCIDENTAL = ("data_dir", "options.", "trainer.resume", "definition.command", "format")


def flat_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A `run.json` by dotted names, without what is incidental."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat |= flat_settings(value, f"{prefix}{name}.")
        elif not (path := prefix + name).startswith(_INCIDENTAL):
            flat[path.removeprefix("definition.")] = value
    return flat


def differences(*configs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all, with its value in each."""
    if not all("definition" in one for one in configs):  # Release 0.1 recorded none.
        configs = tuple({k: v for k, v in one.items() if k != "definition"} for one in configs)
    flats = [flat_settings(one) for one in configs]
    # A slow machine digests fewer rows, and digests of unequal samples say nothing.
    if len({one["rows"].partition(":")[0] for one in flats if one.get("rows")}) > 1:
        flats = [{k: v for k, v in one.items() if k != "rows"} for one in flats]
    names = dict.fromkeys(name for flat in flats for name in flat)
    values = {name: [flat.get(name) for flat in flats] for name in names}
    return {name: each for name, each in values.items() if any(v != each[0] for v in each)}
