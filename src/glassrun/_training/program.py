"""A Trainer's options as a program: the same steps for training, a check and a replay."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from glassrun._core.attributes import settings_in
from glassrun._core.batch import Batch
from glassrun._core.generators import Generators
from glassrun._core.metrics import Mean
from glassrun._core.program import Program, State, StepResult
from glassrun._core.snapshot import Snapshot
from glassrun._data.readers.feeds import feed_for
from glassrun._runs.building import Origin, construct, fill
from glassrun._runs.checkpoints import Checkpoint
from glassrun._runs.history import Fork
from glassrun._runs.run import checkpoint_of
from glassrun._runs.states import from_each_process
from glassrun._runs.weights import load_fitting
from glassrun._torch.clock import at_step, clock, stamp
from glassrun._torch.devices import resolve_precision
from glassrun._torch.distributed.blocks import activations_recomputed
from glassrun._torch.distributed.parallel import Forward
from glassrun._torch.distributed.processes import Processes
from glassrun._torch.kernels import kernels_chosen, recurrent_layers_outside_autocast
from glassrun._torch.modules import named_state
from glassrun._torch.seeding import seed_globals, step_seed
from glassrun._training import structure
from glassrun._training.building import build_engine, build_state, build_stopping
from glassrun._training.hooks import Hooks
from glassrun._training.modes import WholeModelMode
from glassrun._training.options import Options, assembly_of
from glassrun._training.skips import Skips
from glassrun._training.step import Step, StepContext, Writers
from glassrun._util.errors import warn
from glassrun.summary._step import current_step


class TrainingProgram(Program):
    """It reads no run directory and writes none. `build` makes its parts."""

    def __init__(
        self,
        options: Options,
        processes: Processes,
        device: torch.device,
        writers: Writers,
        is_interrupted: Callable[[], bool] = bool,
    ) -> None:
        self.options, self.run_dir, self.processes = options, options.run_dir, processes
        self.writers, self._device, self._is_interrupted = writers, device, is_interrupted

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def number(self) -> int:
        """Of the steps that have been taken."""
        return self.train_state.number

    def build(
        self,
        cleanup: ExitStack,
        checkpoint: Checkpoint | None = None,
        *,
        weights: Mapping[str, Any] | None = None,
        forks: Sequence[Fork] = (),
        in_turn: int = 1,
        as_stream: bool = False,
    ) -> None:
        """With a `checkpoint`, the model has its `weights`, and `restore` puts back the rest."""
        options, device, processes = self.options, self.device, self.processes
        cleanup.enter_context(at_step(checkpoint.state["step"] if checkpoint else 0))
        clock.was_read = bool(checkpoint and checkpoint.state.get("reads_step"))
        cleanup.callback(current_step.set, current_step.get())
        kernels = {name: getattr(options, name) for name in ("deterministic", "cudnn_benchmark")}
        cleanup.enter_context(kernels_chosen(device, **kernels))
        self.feed = feed_for(options.data, options.seed, processes, device, as_stream)
        cleanup.callback(self.feed.close)
        self.stopping = build_stopping(options, self.feed.steps_per_epoch)

        self.model = model = construct(options.model, options.seed)
        stamp(model, None)
        self.structure = structure.describe(model, options.loss)  # As it was built
        forward = Forward(model, processes, options.parallel, options.compile)
        warm = options.warm_start
        origin = Origin(
            seed=options.seed,
            checkpoint=checkpoint,
            weights=weights,
            initialize=assembly_of(options).initialize,
            warm_start=None if warm is None else lambda: checkpoint_of(warm),
            adapt=assembly_of(options).adapt,
        )
        self.rebuildable = fill(model, origin, device, forward)
        if options.recompute:
            cleanup.enter_context(activations_recomputed(model))
        if device.type != "cpu" and resolve_precision(options.precision, device) == "bfloat16":
            cleanup.enter_context(recurrent_layers_outside_autocast(model))

        self.train_state = state = build_state(options, forward, device, self.stopping)
        cleanup.callback(lambda: stamp(model, state.number))
        self.optimizers = state.optimizers.all
        self.engine = build_engine(options, state, forward, device, in_turn)
        self.hooks = Hooks(options.hooks, processes, options.seed, self._on_results)
        cleanup.callback(self.hooks.close)
        state.parts |= {"hooks": self.hooks, "stopping": self.stopping}
        self.context = StepContext(
            engine=self.engine,
            mode=WholeModelMode(model),
            stopping=self.stopping,
            results=lambda: self.hooks.results,
            writers=self.writers,
            is_interrupted=self._is_interrupted,
        )
        cleanup.enter_context(self.context.mode.watched())
        self._skips, self._in_turn = Skips(forks, processes), in_turn
        # The last step. After `restore`, only its result is known, until `recall_last_step`.
        self.last_step: Step | None = None
        self.last_result: StepResult | None = None
        self._is_finished, self._has_position = True, False

    def batch(self, number: int) -> Batch | None:
        self._has_position = True
        if (batch := self.feed.batch(number)) is None:
            return None
        if self._in_turn > 1:
            batch = batch.made_of(self.feed.per_process(number, batch, self._in_turn))
        return self._skips.apply(number, batch)

    def step(self, batch: Batch) -> StepResult:
        """Its hooks are then pending."""
        state = self.train_state
        current_step.set(state.number + 1)
        result = self.engine.step(batch)
        self.stopping.note_loss(state.number, result.loss)
        if self.hooks.hooks:
            self.hooks.note_due(state.number)
        self.last_step, self.last_result = Step(self.context, batch, result), result
        self._is_finished = False
        return result

    def between_steps(self) -> Step | None:
        """Run the pending hooks, and give the last step, if this has not been done for it."""
        if self._is_finished or self.last_step is None:
            return None
        self.hooks.run_pending(self.last_step)
        self._is_finished = True
        return self.last_step

    def loss(self, batch: Batch) -> Any:
        return self.options.loss(self.model, batch.data)

    def progress(self) -> tuple[int, int, bool]:
        """It changes whenever the state may have."""
        return self.train_state.number, self.hooks.calls, self._is_finished

    def state(self, processes: Processes | None = None) -> State:
        """Every one of the `processes` must call it. Only the first gets all their parts."""
        live, turns = self.train_state, self.engine.settings.backward.turns
        self.context.mode.settle()
        own = {name: part.state_dict() for name, part in live.parts.items()}
        own |= {"last_step": self._describe_last_step(), "structure": self.structure}
        if self._has_position or not live.number:
            own["data"] = self.feed.state_after(live.number)
        if turns:
            parts = {name: [one[name] for one in (own, *turns.of_others(own))] for name in own}
        else:
            parts = from_each_process(processes or self.processes, own)
        return State(
            step=live.number,
            model=named_state(live.model),
            optimizer=live.optimizers.state_dict(),
            average=live.average.state_dict() if live.average else None,
            parts=parts,
            summary={
                "seconds": self.stopping.elapsed,
                "skipped_steps": live.skipped,
                "attributes": settings_in(own["attributes"]),
                "reads_step": clock.was_read,
            },
        )

    def restore(self, state: State) -> None:
        """Without weights in the state, they are taken to be in place already."""
        live, rank = self.train_state, self.processes.rank
        own = {name: each[rank % len(each)] for name, each in state.parts.items()}
        if "structure" in own:
            structure.report_changes(own["structure"], self.structure, own["attributes"]["values"])
        live.number, live.skipped, live.is_whole = state.step, state.summary["skipped_steps"], True
        if state.model:
            load_fitting(self.model, state.model)
        live.optimizers.load_state_dict(state.optimizer, scale_rates=bool(live.schedulers.all))
        for name in (name for name in live.parts if name in own):
            live.parts[name].load_state_dict(own[name])
        if live.average is not None and state.average is not None:
            live.average.load_state_dict(state.average)
        if turns := self.engine.settings.backward.turns:
            turns.restore(state.parts)
        if "data" in own:
            self.feed.go_on_after(state.step, state.parts["data"])
        self._has_position = "data" in own
        self.stopping.start_clock(state.summary["seconds"])
        self._restore_last_step(None if state.summary.get("finished") else own.get("last_step"))
        if state.summary.get("first_process_only"):
            warn(
                f"The first process saved step {state.step} alone, after another had failed. Any "
                "state that hooks, the loss or the model keep apart on each process is now the "
                "first's."
            )

    def recall_last_step(self, always: bool) -> None:
        """Read its batch again, if an error or a signal came between the step and its end."""
        wanted = self.processes.any([always or not self._is_finished])[0]
        if self.last_result and wanted and (batch := self.batch(self.number)):
            self.last_step = Step(self.context, batch, self.last_result)
            current_step.set(self.number)

    def seeder(self, quickly: bool = False) -> Callable[[nn.Module, Snapshot], None]:
        seed, device = step_seed(self.engine.seed, self.number), self.device
        loss, own = self.options.loss, self.train_state.generators
        saved = own.state_dict() if own.found or not quickly else {}

        def seed_as_then(model: nn.Module, undo: Snapshot) -> None:
            seed_globals(seed, device)
            if not saved:
                return
            generators = Generators({"model": model, "loss": loss})
            undo.add_generators(generators.found.values())
            generators.load_state_dict(saved)

        return seed_as_then

    def _describe_last_step(self) -> dict[str, Any] | None:
        if (result := self.last_result) is None:
            return None
        return {
            "metrics": {name: float(mean.compute()) for name, mean in result.metrics.items()},
            "rates": list(map(float, result.rates)),
            "norm": float(result.gradient_norm),
            "yielded": self._is_finished,
        }

    def _restore_last_step(self, saved: Mapping[str, Any] | None) -> None:
        self.last_step, self.last_result, self._is_finished = None, None, True
        if saved:
            metrics = {name: Mean(value, 1) for name, value in saved["metrics"].items()}
            figures = saved["metrics"]["loss"], saved["norm"], saved["rates"]
            self.last_result = StepResult(*figures, metrics=metrics)
            self._is_finished = saved["yielded"]

    def _on_results(self, name: str, results: Mapping[str, Any], is_extra: bool) -> None:
        stopping, state = self.stopping, self.train_state
        if name == stopping.monitor.hook:
            stopping.note_results(state.number, results)
            self.writers.record_monitored(name, state.number, results)
            if not is_extra:  # A run that is then given more steps must not depend on it.
                state.schedulers.after_evaluation(results[stopping.monitor.metric])
