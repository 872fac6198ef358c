"""Chooses the model and the length of training, from the data's size and never from a clock."""

import importlib.util
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt

from glassrun._data import statistics
from glassrun._data.chats.kind import Chats
from glassrun._data.info import DataInfo, Dataset
from glassrun._data.pretrained import download_pretrained, model_settings
from glassrun._data.text.vocabulary import FILE_NAME
from glassrun._util.errors import GlassrunError, option, warn
from glassrun._util.files import read_json
from glassrun._util.settings import checked

_PICTURE_SIDES = (224, 168, 112)
_ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_PICTURES = "facebook/dinov2-small"
# The weights that each token meets, known here so that a model too slow to use is not fetched.
_WEIGHTS = {_ENGLISH: 11e6, _MULTILINGUAL: 22e6, _PICTURES: 22e6}
_OPERATIONS_A_SECOND = {"cpu": 1e11, "mps": 1e12}
_USUAL_SECONDS = 300
_TUNING_EPOCHS = 3
_FEWEST_TO_JUDGE_TUNING = 200
_TOKENS_AT_ONCE_ON_CPU = 2048
_MOST_OUTPUTS = 16_000  # Of all the members together
_PATIENT = " It trains until 8 evaluations in a row bring nothing better."


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the user asked of `fit`."""

    pretrained: str | None
    from_scratch: bool
    seconds: float | None
    device: torch.device
    hparams: Mapping[str, Any]

    @property
    def speed(self) -> float:
        return _OPERATIONS_A_SECOND.get(self.device.type, 2e13)

    @property
    def operations(self) -> float:
        """About as many as the time allows."""
        return self.speed * (self.seconds or _USUAL_SECONDS)


@dataclass
class Plan:
    model: str
    reason: str
    hparams: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    setup: float = 0
    """About how many seconds pass before the first step."""

    def settle(self, chosen: Mapping[str, Any]) -> None:
        """Take what cross-validation chose, in place of stopping early."""
        self.hparams |= chosen
        self.options |= {"patience": None}
        self.setup, share = 0, chosen["linear_share"]
        length = f"It trains for {chosen['train_steps']:,} steps"
        linear = f", and a linear model gives {share:.0%} of its answer" if share else ""
        self.reason = f"{self.reason.removesuffix(_PATIENT)} {length}{linear}."


def choose(dataset: Dataset, wishes: Wishes) -> Plan:
    choice = _for_chats if isinstance(dataset.info.kind, Chats) else _for_labels
    plan = choice(dataset, wishes)
    if wishes.hparams.keys() & {"train_steps", "epochs"}:
        del plan.hparams["train_steps"]
    plan.hparams |= wishes.hparams
    plan.options = {"monitor": "loss", "keep": 1, "log_every": 50, **plan.options}
    return plan


def _for_chats(dataset: Dataset, wishes: Wishes) -> Plan:
    """As for a table, the rate is constant and the weights are averaged, so a clock may end it."""
    name = read_json(dataset.info.assets / FILE_NAME)["source"]
    config = model_settings(download_pretrained(name))[0].get_text_config(decoder=True)
    tuning = wishes.hparams.get("tuning", "lora")
    batch = checked("hparam", "batch_size", wishes.hparams.get("batch_size", 8), PositiveInt)
    lengths = dataset.records("train").lengths("tokens")
    steps = max(100, math.ceil(_TUNING_EPOCHS * len(lengths) / batch))
    affordable = wishes.operations / (4 * _weights(name) * batch * lengths.mean())
    asked = checked("hparam", "train_steps", wishes.hparams.get("train_steps"), PositiveInt | None)
    expected = min(asked or steps, affordable if wishes.seconds else math.inf, 12_000)
    period = max(10, int(expected) // 6)
    # Wider models want lower rates, and LoRA about ten times that of whole tuning.
    rate = min(5e-3, 1.5 / config.hidden_size) / (10 if tuning == "whole" else 1)
    is_limited = wishes.seconds or wishes.hparams.keys() & {"train_steps", "epochs"}
    # A system that runs out of main memory kills the process, so no step could be tried again.
    tokens = batch * np.quantile(lengths, 0.9) if wishes.device.type == "cpu" else 1
    parts = min(batch, math.ceil(tokens / _TOKENS_AT_ONCE_ON_CPU))
    in_parts = {"microbatches": parts, "eval_batch_size": batch // parts}
    length = "as long as you allow" if is_limited else f"for {steps:,} steps"
    return Plan(
        "pretrained_chat",
        f"The model is pretrained_chat, on {name}. It is tuned ({tuning}) {length}, or until 3 "
        "evaluations in a row bring nothing better.",
        {
            "train_steps": None if wishes.seconds else steps,
            "learning_rate": float(f"{rate:.2g}"),
            "schedule": "constant",
            "ema": 0.999,  # Over the last tenth of the steps, up to 1,000
            **(in_parts if parts > 1 else {}),
        },
        {
            "eval_every": period,
            "eval_steps": parts * max(10, period // 8),
            "patience": 3,
            "log_every": 10,
            "save_frozen": False,
        },
    )


def _for_labels(dataset: Dataset, wishes: Wishes) -> Plan:
    data = dataset.info
    kind: Any = data.kind
    if kind.output_shape(data.features) is None:
        raise GlassrunError(
            "The data has no label. Put pictures in a folder for each class, or name what to "
            f"predict with {option('label')}: {', '.join([*data.features][:100])}. For prompts and "
            f"their answers, give {option('prompt')} and {option('answer')}."
        )
    shape, stored = data.input_shape, data.features[kind.input_names[0]]
    pictures = stored.dtype == "uint8" and _channels(shape) in (1, 3, 4)
    if wishes.pretrained and not (kind.texts or pictures):
        raise GlassrunError(
            f"{wishes.pretrained} has nothing to read: the data has no text and no uint8 pictures. "
            f"Name a column of text with {option('text')}."
        )
    plan = None
    if not wishes.from_scratch and (kind.texts or pictures):
        plan = _for_text(dataset, wishes) if kind.texts else _for_pictures(data, wishes)
    plan = plan or _from_scratch(data, wishes)
    # With many classes, the loss turns upwards long before accuracy stops rising.
    if _has_one_class(data) and len(data.class_counts) > 10 and data.sizes["eval"] >= 500:
        plan.options["monitor"] = "accuracy"
    members = _MOST_OUTPUTS // max(1, len(data.class_counts))
    if members < 8 and plan.model in ("table_net", "pretrained"):
        plan.hparams |= {"members": max(1, members), "eval_batch_size": 256}
    return plan


def _channels(shape: tuple[int, ...]) -> int:
    """Of a picture with this shape, or 0 if no picture has it."""
    return (*shape, 1)[2] if len(shape) in (2, 3) else 0


def _has_one_class(data: DataInfo) -> bool:
    kind: Any = data.kind
    return bool(data.class_counts) and not data.features[kind.label].shape


def _until_no_better(data: DataInfo, wishes: Wishes, model: str, reason: str) -> Plan:
    """A constant rate, averaged weights and patience suit any length, so a clock may end it."""
    rows = data.sizes["train"]
    batch = min(max(32, 2 ** round(math.log2(rows / 30))), 256 if rows < 200_000 else 1024)
    # Evaluation takes about a tenth of the time, or less.
    period = max(20, min(rows // batch, 250), 3 * data.sizes["eval"] // batch)
    steps = None if wishes.seconds else max(6000, 3 * rows // batch)
    return Plan(
        model,
        reason + _PATIENT,
        {"batch_size": batch, "train_steps": steps, "schedule": "constant", "ema": 0.99},
        {"eval_every": period, "patience": 8},
    )


def _from_scratch(data: DataInfo, wishes: Wishes) -> Plan:
    shape = data.input_shape
    if len(shape) == 1:
        return _until_no_better(data, wishes, "table_net", "The model is table_net.")
    if not (_has_one_class(data) and 1 <= _channels(shape) <= 4 and min(shape[:2]) >= 8):
        return _until_no_better(data, wishes, "mlp", "The model is mlp.")
    rows, pixels = data.sizes["train"], shape[0] * shape[1]
    affordable = wishes.operations / (64 * pixels * 3e5)
    steps = math.ceil(max(50, min(max(300, 12 * rows / 64), affordable)))
    small = min(shape[:2]) < 16
    hparams = {
        "batch_size": 64,
        "train_steps": steps,
        "widths": (32, 64) if small else (32, 128, 192),
        "shift": 0 if small else 2,
        "flip": False,  # Two classes may be each other's mirror image.
    }
    reason = f"The model is convnet, from scratch, for {steps:,} steps."
    return Plan("convnet", reason, hparams, {"eval_every": max(10, steps // 10)})


def _for_text(dataset: Dataset, wishes: Wishes) -> Plan | None:
    data = dataset.info
    kind: Any = data.kind
    columns = statistics.sample(dataset.records("train"), kind.texts).values()
    texts = [" ".join(row)[:1200] for row in zip(*columns, strict=True)]
    letters = [letter.isascii() for text in texts[:500] for letter in text if letter.isalpha()]
    name = wishes.pretrained or (_ENGLISH if np.mean(letters or [True]) > 0.98 else _MULTILINGUAL)
    length = float(np.mean([len(text) for text in texts]))
    reading = 2 * _weights(name) * (2 + length / 4) * sum(data.sizes.values())
    # Names and codes beside other columns mean little to a model of sentences.
    brief = length < 35 and len(kind.input_names) > len(kind.texts)
    if not wishes.pretrained and (brief or reading > 2 * wishes.operations):
        return None
    return _pretrained(data, wishes, name, reading, {})


def _for_pictures(data: DataInfo, wishes: Wishes) -> Plan | None:
    name, stored = wishes.pretrained or _PICTURES, max(data.input_shape[:2])

    def reading(side: int) -> float:
        return 2 * _weights(name) * (side / 14) ** 2 * sum(data.sizes.values())

    useful = [side for side in _PICTURE_SIDES if side <= 4 * stored]
    side = next(
        (one for one in useful if reading(one) <= wishes.operations / 2), _PICTURE_SIDES[-1]
    )
    # Small grey pictures are unlike photographs, and many small ones are enough to learn from.
    unsuited = (stored <= 32 and _channels(data.input_shape) == 1) or stored < 28
    if not wishes.pretrained and (
        unsuited or (stored <= 64 and reading(side) > 2 * wishes.operations)
    ):
        return None
    sizing = {} if side == _PICTURE_SIDES[0] else {"image_size": side}
    return _pretrained(data, wishes, name, reading(side), sizing)


def _pretrained(
    data: DataInfo, wishes: Wishes, name: str, reading: float, hparams: Mapping[str, Any]
) -> Plan | None:
    """`reading` is the operations of one pass over all the data."""
    kind: Any = data.kind
    if not wishes.pretrained and not _is_available(name, tokenizer=bool(kind.texts)):
        return None
    epochs = min(_TUNING_EPOCHS, (wishes.operations - reading) / (2.5 * reading))
    worthwhile = epochs >= 1 and data.sizes["eval"] >= _FEWEST_TO_JUDGE_TUNING
    # A model of stages, such as a ResNet, may have no linear layer for LoRA to adapt.
    of_stages = "hidden_sizes" in read_json(download_pretrained(name) / "config.json")
    usual = ("whole" if of_stages else "lora") if worthwhile else "frozen"
    tuning = wishes.hparams.get("tuning", usual)
    reason = f"The model is pretrained, on {name}"
    if tuning == "frozen":
        plan = _until_no_better(data, wishes, "pretrained", f"{reason}, which stays frozen.")
    else:
        rows = data.sizes["train"]
        steps = max(30, math.ceil(max(epochs, 1) * rows / 32))
        plan = Plan(
            "pretrained",
            f"{reason}. Its head trains first. Then it is tuned ({tuning}), for as long as "
            "validation finds that better.",
            {
                "batch_size": 32,
                "train_steps": steps,
                "head_steps": min(max(100, 10 * rows // 256), 2000),
                "learning_rate": 2e-4,
                "warmup_steps": 10,
                "precision": "auto",
            },
            {"eval_every": max(10, steps // 10), "patience": 3},
        )
    plan.hparams |= {"pretrained": name, "tuning": tuning, **hparams}
    plan.options["save_frozen"] = False  # The run's assets hold them, once.
    plan.setup = reading / wishes.speed
    return plan


def _is_available(name: str, *, tokenizer: bool) -> bool:
    """A model that fit chose by itself is no reason to fail."""
    try:
        if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
            raise GlassrunError("It needs the 'pretrained' extra: pip install \".[pretrained]\"")
        download_pretrained(name, tokenizer=tokenizer)
    except GlassrunError as error:
        warn(f"Training from scratch, though {name} would probably do better. {error}")
        return False
    return True


def _weights(name: str) -> float:
    if name in _WEIGHTS:
        return _WEIGHTS[name]
    folder = download_pretrained(name)
    config = read_json(folder / "config.json")
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 4
    looked_up = config.get("vocab_size", 0) * config.get("hidden_size", config.get("dim", 0))
    return float(max(stored - looked_up, stored / 10))
