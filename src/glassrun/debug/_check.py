"""`check`: silent bugs in a training program, found by experiment."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

import glassrun
from glassrun._checks.checking import check_program
from glassrun._checks.report import Report
from glassrun._core.program import Program
from glassrun._runs.run import Run
from glassrun._torch.devices import CPU, device_of
from glassrun._util.errors import GlassrunError


def check(
    run: "glassrun.Trainer | Run | nn.Module | Callable[[], nn.Module]",
    loss: Callable[[Any, Any], Any] | None = None,
    data: Iterable[Any] | None = None,
    *,
    optimizer: Any = None,
    eval_data: Iterable[Any] | None = None,
    waive: Collection[str] = (),
    seconds: float | None = None,
    read_iterators: bool = True,
) -> Report:
    """Look for silent bugs in a training program, and leave it as it was.

        print(check(trainer))
        print(check(model, loss, batches, optimizer=optimizer, eval_data=held_out))

    `run` is a Trainer, the Run of a registered model, or a model. A model needs `loss` and `data`
    too. `loss` is a function `loss(model, batch)` or a criterion such as `nn.CrossEntropyLoss()`,
    and `data` yields batches. Pass `optimizer` (a built one, or a function that builds one from
    the model) and `eval_data` to have those checked as well.

    `waive` names findings that are deliberate, which go to the report's `waived`. `seconds` limits
    the time: no experiment begins after it has passed. Batches that are read from an iterator
    cannot be put back, so `read_iterators=False` skips all checks if the program holds one.
    """
    is_bare = not isinstance(run, Program | Run | glassrun.Trainer)
    if not (is_bare or (loss is None and data is None and optimizer is None)):
        raise GlassrunError("A Trainer or a Run has its own loss, data and optimizer.")
    given: Any = _bare(run, loss, data, optimizer) if is_bare else run
    given = given.trainer() if isinstance(given, Run) else given
    return check_program(
        given if isinstance(given, Program) else given._trial_program(),
        eval_data=eval_data,
        waive=waive,
        seconds=seconds,
        read_iterators=read_iterators,
        is_bare=is_bare,
        knows_optimizer=not is_bare or optimizer is not None,
    )


def _bare(model: Any, loss: Any, data: Any, optimizer: Any) -> "glassrun.Trainer":
    if not callable(model) or loss is None or data is None:
        raise GlassrunError(
            "check takes a Trainer, the Run of a registered model, or a model with its loss and "
            "batches: check(model, loss, data)."
        )
    if isinstance(optimizer, type) or (isinstance(data, tuple) and all(map(torch.is_tensor, data))):
        raise GlassrunError(
            "`data` yields batches, as a DataLoader or a list of them does, and `optimizer` is one "
            "that is built, or a function of the model."
        )
    if str(getattr(loss, "__module__", "")).startswith("torch.nn."):
        criterion = loss

        def loss(model: nn.Module, batch: Any) -> Any:
            *inputs, target = batch.values() if isinstance(batch, dict) else batch
            return criterion(model(*inputs), target)

    device = device_of(model) if isinstance(model, nn.Module) else CPU
    trainer = glassrun.Trainer(
        model, loss, data, run_dir="", device=None if device.type == "meta" else device
    )
    if optimizer is not None:
        trainer.optimizer = optimizer if callable(optimizer) else lambda _: optimizer
    return trainer
