"""A Trainer may hold live objects: a module, a loss, hooks. A replay gives them back unchanged."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from glassrun._core.attributes import SCALARS
from glassrun._core.snapshot import Stateful
from glassrun._runs.checkpoints import PARTS, Checkpoint
from glassrun._runs.tensor_files import read_tree
from glassrun._torch.clock import at_step, stamp, step_of
from glassrun._torch.modules import named_modules, named_weights, own_buffers
from glassrun._torch.nested import cloned
from glassrun._training.hooks import Periodic
from glassrun._training.options import Options


class Loan:
    def __init__(self, options: Options) -> None:
        self.model = options.model if isinstance(options.model, nn.Module) else None
        hooks = [one.hook if isinstance(one, Periodic) else one for one in options.hooks.values()]
        data = [] if isinstance(options.data, DataLoader) else [options.data]
        owners = [options.loss, options.update, *hooks, *data]
        parts = [Stateful(one) for one in owners if hasattr(one, "load_state_dict")]
        self._parts = [(part, cloned(part.state_dict())) for part in parts]
        modules = list(self.model.modules()) if self.model is not None else []
        tables = [table for one in modules for table in (vars(one), own_buffers(one))]
        self._tables = [(table, dict(table)) for table in tables]
        tensors = {id(t): t for one in modules[:1] for t in (*one.parameters(), *one.buffers())}
        self._tensors = [
            (one, one.data, one.detach().to("cpu", copy=True), one.grad, one.requires_grad)
            for one in tensors.values()
            if not (nn.parameter.is_lazy(one) or one.is_meta)
        ]
        with at_step(0):
            self.trained_steps = 0 if self.model is None else step_of(self.model)

    def give_back(self) -> None:
        for table, before in self._tables:
            table.clear()
            table.update(before)
        for tensor, memory, values, gradient, is_trained in self._tensors:
            tensor.grad, tensor.data = None, memory.copy_(values)
            tensor.grad, tensor.requires_grad = gradient, is_trained
        for part, before in self._parts:
            part.load_state_dict(cloned(before))
        if self.model is not None:
            stamp(self.model, self.trained_steps or None)

    def untrain(self, first: Checkpoint, newest: Checkpoint) -> None:
        """Take back what hooks did to a module's settings, since checkpoints hold only changes."""
        if self.model is None or first.state["format"] == 1:
            return
        holders: dict[str, Any] = {**named_modules(self.model), **named_weights(self.model)}
        as_built = _part(first, "structure")["settings"]
        for (path, name), value in _part(newest, "attributes")["values"].items():
            present = getattr(holders.get(path), name, ...)
            if isinstance(present, SCALARS) and isinstance(value, SCALARS):
                shown = repr(not value) if name == "training" else as_built.get((path, name), "")
                with suppress(ValueError, SyntaxError):
                    setattr(holders[path], name, ast.literal_eval(shown))


def _part(checkpoint: Checkpoint, name: str) -> Mapping[str, Any]:
    part: Mapping[str, Any] = read_tree(checkpoint.folder / PARTS, only={name})[name][0]
    return part
