"""Lightning and Hugging Face's Trainer keep the loop to themselves, and call a `training_step`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from glassrun._util.patching import Patches

Variables = Mapping[str, Any]
# It takes one micro-batch's variables as far as the backward pass, and knows the whole step's.
Perform = Callable[[Variables, Sequence[Variables]], None]


class Call(NamedTuple):
    batch: str  # The argument that holds it
    perform: Perform


def call_in(frame: FrameType, variables: Variables) -> Call | None:
    """For a frame that has just begun."""
    owner = variables.get("self")
    classes = _classes_of(owner)
    if ("transformers", "Trainer") in classes and {"model", "inputs"} <= variables.keys():
        return Call("inputs", _hugging_face)
    names, rest, *_ = inspect.getargs(frame.f_code)
    if any(name == "LightningModule" for _, name in classes) and (names[1:] or rest):
        return Call([*names[1:], rest][0], _lightning(names[1:], rest))  # type: ignore[arg-type]
    return None


def held_out_among(objects: Iterable[Any]) -> Any:
    """Hugging Face's Trainer makes that loader only when it evaluates."""
    for trainer in (one for one in objects if ("transformers", "Trainer") in _classes_of(one)):
        if (data := trainer.eval_dataset) is not None:
            return trainer.get_eval_dataloader(next(iter(data)) if type(data) is dict else None)
    return None


def _classes_of(owner: Any) -> set[tuple[str, str]]:
    return {(one.__module__.partition(".")[0], one.__name__) for one in type(owner).__mro__}


def _hugging_face(variables: Variables, step: Sequence[Variables]) -> None:
    trainer, batches = variables["self"], [one["inputs"] for one in step]
    _, items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
    with Patches() as patches:
        patches.replace(trainer, "current_gradient_accumulation_steps", len(batches))
        trainer.training_step(variables["model"], variables["inputs"], items)


def _lightning(names: list[str], rest: str | None) -> Perform:
    def perform(variables: Variables, step: Sequence[Variables]) -> None:
        module = variables["self"]
        plugin, arguments = module.trainer.precision_plugin, [variables[name] for name in names]
        with Patches() as patches, plugin.train_step_context():
            for name in ("log", "log_dict"):  # Outside its turn, they would raise.
                patches.replace(module, name, lambda *given, **named: None)
            output = module.training_step(*arguments, *(variables[rest] if rest else ()))
        if module.automatic_optimization and output is not None:
            loss = output["loss"] if isinstance(output, Mapping) else output
            loss = loss / (module.trainer.accumulate_grad_batches if len(step) > 1 else 1)
            scaler = getattr(plugin, "scaler", None)
            module.backward(scaler.scale(loss) if scaler else loss)

    return perform
