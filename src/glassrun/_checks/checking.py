"""Sets a program up for the checks, runs them, and puts everything back."""

import copy
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from glassrun._checks.lab import Lab
from glassrun._checks.registry import all_checks, described, run_checks
from glassrun._checks.report import Finding, Report
from glassrun._core.snapshot import Snapshot
from glassrun._runs.building import construct
from glassrun._runs.run import Run
from glassrun._runs.store import Monitor
from glassrun._torch.devices import CPU, device_of, pick_device
from glassrun._torch.distributed.processes import ALONE
from glassrun._torch.modules import is_on_meta
from glassrun._torch.seeding import globals_preserved
from glassrun._training.evaluation.evaluator import Evaluator
from glassrun._training.hooks import Periodic
from glassrun._training.options import Options
from glassrun._training.program import assemble
from glassrun._util.errors import GlassrunError, log, unknown_name


def check(
    run: Options | Run | nn.Module | Callable[[], nn.Module],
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
    waive = [waive] if isinstance(waive, str) else waive
    for name in set(waive) - all_checks().keys():
        raise unknown_name("check", name, all_checks())
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    is_trainer = isinstance(run, Options | Run)
    if isinstance(run, Options | Run):
        if not (loss is None and data is None and optimizer is None):
            raise GlassrunError("A Trainer or a Run has its own loss, data and optimizer.")
        trainer: Options = run.trainer() if isinstance(run, Run) else run
    else:
        trainer = _bare(run, loss, data, optimizer)
    options, device = copy.copy(trainer), pick_device(trainer.device)
    eval_data = _evaluation_data(trainer) if eval_data is None else eval_data
    with ExitStack() as cleanup:
        _isolate(cleanup, device)
        theirs = ("model", "loss", "update", "optimizer", "schedule", "scheduler", "data")
        original = cleanup.enter_context(Snapshot())
        original.add_reachable({name: getattr(options, name) for name in theirs})
        original.add_reachable({"eval_data": eval_data})
        if original.iterators() and not read_iterators:
            reason = f"`{original.iterators()[0]}` is an iterator, which cannot be put back"
            return Report(not_run=dict.fromkeys(all_checks(), reason))
        if is_trainer and "data" in original.iterators():
            trainer.data, options.data = itertools.tee(trainer.data)
        options.hooks = dict.fromkeys(options.hooks, lambda step: None)
        options.compile = options.recompute = False
        try:
            options.model = _own_model(options, original)
            nowhere: Any = None
            program = assemble(options, cleanup, processes=ALONE, device=device, outlet=nowhere)
            options.compile = trainer.compile
            lab = Lab(
                options=options,
                program=program,
                original=original,
                eval_data=eval_data,
                is_trainer=is_trainer,
                knows_optimizer=is_trainer or optimizer is not None,
                processes=int(os.environ.get("WORLD_SIZE", "1")),
                deadline=deadline,
            )
        except Exception as error:
            message = f"The program cannot be set up for training: {described(error)}"
            not_run = dict.fromkeys(all_checks(), "mend failing-step first")
            del not_run["failing-step"]
            return Report([Finding("failing-step", "error", message)], not_run=not_run)
        lab.notes += [
            f"`{path}` is an iterator, so the batches that were read are gone."
            for path in original.iterators()
            if path.startswith(("data", "eval_data")) and not (is_trainer and path == "data")
        ]
        return run_checks(lab, waive)


def _bare(model: Any, loss: Any, data: Any, optimizer: Any) -> Options:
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
    options = Options(
        model, loss, data, run_dir="", device=None if device.type == "meta" else device
    )
    if optimizer is not None:
        options.optimizer = optimizer if callable(optimizer) else lambda _: optimizer
    return options


def _own_model(options: Options, original: Snapshot) -> nn.Module:
    model = construct(options.model, options.seed)
    is_theirs = id(model) in original.paths
    # Weights that have yet to be made cannot be unmade, so such a model is copied.
    if is_theirs and (is_on_meta(model) or any(map(nn.parameter.is_lazy, model.parameters()))):
        return copy.deepcopy(model)
    return model


def _evaluation_data(trainer: Options) -> Iterable[Any] | None:
    """That of the monitored evaluator, or of the only one."""
    hooks = {k: one.hook if isinstance(one, Periodic) else one for k, one in trainer.hooks.items()}
    found = {name: hook.data for name, hook in hooks.items() if isinstance(hook, Evaluator)}
    only = next(iter(found.values())) if len(found) == 1 else None
    return found.get(Monitor.parse(trainer.monitor, trainer.hooks).hook, only)


def _isolate(cleanup: ExitStack, device: torch.device) -> None:
    """Keep the generators as they are, keep quiet, and have every operation run in plain view."""
    cleanup.enter_context(globals_preserved(device))
    cleanup.enter_context(warnings.catch_warnings(action="ignore"))
    cleanup.callback(log.setLevel, log.level)
    log.setLevel("ERROR")
    cleanup.enter_context(torch.enable_grad())
    cleanup.enter_context(torch.compiler.set_stance("force_eager"))
    fast_path = torch.backends.mha
    cleanup.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
    fast_path.set_fastpath_enabled(False)
