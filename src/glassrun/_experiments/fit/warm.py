"""`fit` with a warm start: what it takes over from the earlier run."""

from typing import Any

import numpy as np

from glassrun._data.hold_out.keys import Keys, row_keys
from glassrun._data.info import is_of_a_table
from glassrun._data.labelled import LabelledKind
from glassrun._experiments.fit.plans import Plan
from glassrun._experiments.fit.source import SOURCES
from glassrun._runs.checkpoints import MODEL, verified
from glassrun._runs.mirror import location_of
from glassrun._runs.run import Run, need_recipe, validated_checkpoint
from glassrun._runs.store import Store
from glassrun._runs.tensor_files import stored_shapes
from glassrun._util.errors import GlassrunError, option
from glassrun.records import Records

_OF_ONE_FILE = (*SOURCES, "decimal", "date_order", "encoding", "sheet", "pretrained", "warm_start")
_OF_THE_MODEL = (
    *("members", "hidden_sizes", "embedding_size", "linear_share", "widths"),
    *("tuning", "lora_rank", "max_length", "image_size"),
)


def earlier_run(place: str, new: Store) -> Run:
    need_recipe(run := Run(place))
    if run.path.resolve() == new.path.resolve():
        raise GlassrunError(
            f"A warm start makes a new run. Give it a {option('run_dir')} of its own."
        )
    return run


def options_of(old: Run) -> dict[str, Any]:
    """Those that say what to learn, and how to split."""
    asked = old.config.get("fit", {}).get("asked", {})
    kind = old.data.kind
    label = (
        {"label": kind.label} if is_of_a_table(old.data) and isinstance(kind, LabelledKind) else {}
    )
    return label | {name: one for name, one in asked.items() if name not in _OF_ONE_FILE}


def pretrained_of(old: Run) -> str | None:
    if old.config["model"] == "pretrained_chat":
        return old.config.get("fit", {}).get("asked", {}).get("pretrained")  # type: ignore[no-any-return]
    return str(old.config["hparams"].get("pretrained") or "none")


def hparams_of(old: Run) -> dict[str, Any]:
    """Those that give the model its shape."""
    hparams = {name: one for name, one in old.config["hparams"].items() if name in _OF_THE_MODEL}
    shapes = stored_shapes(verified(validated_checkpoint(old), (MODEL,)).folder / MODEL)
    for name in (name for name in shapes if name.endswith("numbers.starts")):
        hparams["bins"] = shapes[name][1]
    return hparams


def start_from(old: Run, plan: Plan) -> None:
    """From the weights that never met a held-out row, so that validation stays honest."""
    if plan.model != old.config["model"]:
        raise GlassrunError(
            f"{old.path} is a run of {old.config['model']}, and this data needs {plan.model}. "
            f"Leave out {option('warm_start')}."
        )
    plan.options["warm_start"] = location_of(validated_checkpoint(old))
    if plan.hparams.get("linear_share"):
        plan.hparams["linear_penalty"] = None
    if "head_steps" in plan.hparams:
        plan.hparams["head_steps"] = 0


def keys_trained_on(old: Run) -> Keys:
    kind: Any = old.data.kind
    inputs = {name: old.data.features[name] for name in kind.input_names}
    batches = Records(old.records("train").paths, inputs).batches(4096, seed=None)
    return np.concatenate([*map(row_keys, batches)])
