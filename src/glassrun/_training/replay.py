"""A Trainer as it was at each step of its run."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from glassrun._core.batch import Batch
from glassrun._core.journal import hook_bits
from glassrun._core.program import State
from glassrun._core.snapshot import Snapshot
from glassrun._runs.checkpoints import Checkpoint, verified
from glassrun._runs.differences import DATA_DIGESTS, differences
from glassrun._runs.history import History
from glassrun._runs.past import WITHOUT_REPLAY, all_checkpoints, journal_of
from glassrun._runs.states import summary_of
from glassrun._runs.store import Store
from glassrun._torch.clock import stamp_restorer, steps_trained
from glassrun._torch.distributed.processes import Processes
from glassrun._training import config, past
from glassrun._training.hooks import unwrapped
from glassrun._training.migrations import migrated
from glassrun._training.options import Options
from glassrun._training.program import TrainingProgram
from glassrun._training.step import Silent, Step
from glassrun._training.trial import setup_of, users_objects
from glassrun._util.errors import GlassrunError


class ReplayProgram(TrainingProgram):
    """Each `restore` builds it anew, as a resume does, with the settings of that step's attempt."""

    def __init__(self, options: Options, processes: Processes, device: torch.device) -> None:
        super().__init__(options, processes, device, Silent())
        self._today, self.setup = options, setup_of(options, device)
        self._built, self._changes = ExitStack(), dict[str, list[Any]]()
        self._compared: set[int] = set()

    def objects(self) -> dict[str, Any]:
        hooks = {f"hooks.{name}": unwrapped(one) for name, one in self._today.hooks.items()}
        return users_objects(self._today) | hooks

    @contextmanager
    def opened(self, original: Snapshot) -> Iterator[None]:
        self._original, self._store = original, Store(self.run_dir)
        self._journal, self._history = journal_of(self._store), History.read(self._store.path)
        data = self._today.data
        if isinstance(data, Iterator) and not hasattr(data, "load_state_dict"):
            raise GlassrunError(
                f"The data, a {type(data).__name__}, can be read only once, so its batches cannot "
                "be replayed. Give the Trainer an InputReader, or an iterable that starts again "
                f"or has a state_dict. {WITHOUT_REPLAY}"
            )
        for owner in self.objects().values():
            # Asked for its state, a loader would start its workers.
            if not isinstance(owner, type | nn.Module | DataLoader):
                original.add_state(owner)
        for module in (one for one in original.objects if isinstance(one, nn.Module)):
            original.add_callback(stamp_restorer(module))
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
            self.writers = Silent(Path(scratch))
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            cleanup.callback(self._built.close)
            yield

    def restart(self) -> None:
        self._rebuild(None)

    def restore(self, state: State) -> None:
        settings = self._rebuild(state)
        super().restore(migrated(replace(state, model={}), self.train_state, settings))
        if not self.feed.resumes_exactly:  # Before format 3, such data started anew.
            after, epoch = (self._attempt.after, self._attempt.epoch) if self._attempt else (0, 0)
            self.feed.go_on_after(after, [{"epoch": epoch}] * self.processes.size)
            last_needed = self.number - (not self.progress()[2])
            for number in range(after + 1, last_needed + 1):
                self.feed.batch(number)
        self.recall_last_step(always=False)
        super().between_steps()

    def batch(self, number: int) -> Batch | None:
        batch = super().batch(number)
        if batch and self._in_turn > 1 and not batch.per_process:
            self._changes["processes"] = [self._in_turn, 1]
        return batch

    def between_steps(self) -> Step | None:
        """The hooks run where they ran, and the replay resumes where the run did."""
        hooks, number = self.hooks, self.number
        if number <= len(self._journal) and (entry := self._journal[number - 1])["step"]:
            due = {name: entry["hooks"] & bit for name, bit in self._hook_bits.items()}
            hooks.pending = [name for name in hooks.hooks if due.get(name, name in hooks.pending)]
        step = super().between_steps()
        if (attempt := self._history.attempt_of(number + 1)) is not self._attempt:
            if step and attempt and attempt.follows_an_end:
                hooks.run_at_end(step)
            self.restore(self.state().copy())
        return step

    def changes(self) -> dict[str, list[Any]]:
        return self._changes

    def _rebuild(self, state: State | None) -> Mapping[str, Any]:
        self._built.close()
        self._original.restore()
        self._untrain(has_weights=state is not None)
        self._attempt = attempt = self._history.attempt_of(state.step + 1 if state else 1)
        settings = attempt.settings if attempt else self._store.read_config()
        self._hook_bits = hook_bits(settings["trainer"]["hooks"])
        definition = settings.get("definition", {})
        torch.set_num_threads(definition.get("threads") or torch.get_num_threads())
        self.options = past.options_then(self._today, attempt, settings, self._store)
        self.build(
            self._built,
            Checkpoint(state.folder or self._store.path, summary_of(state)) if state else None,
            weights=state.model if state else None,
            forks=self._history.forks,
            in_turn=definition.get("processes", 1) if self.processes.size == 1 else 1,
            as_stream=settings["format"] < 3,
        )
        precision = self.engine.settings.backward.precision
        self.setup = replace(
            self.setup, precision=precision, data_resumes=self.feed.resumes_exactly
        )
        if id(attempt) not in self._compared:
            self._compared.add(id(attempt))
            self._compare(settings, config.describe(self.options, self, settings))
        past.take_rates(self.train_state, attempt, self._journal)
        return settings

    def _untrain(self, has_weights: bool) -> None:
        """A module that the Trainer holds may have been through the run."""
        if not isinstance(model := self._today.model, nn.Module):
            return
        kept = all_checkpoints(self._store)
        if not has_weights and steps_trained(model):
            raise GlassrunError(
                "The run kept no checkpoint from before that step, and the Trainer's module has "
                "been trained, so its first weights are gone. Give it a function that builds them."
                + (f" Steps from {min(kept) + 1} on can be replayed as it is." if kept else "")
            )
        if kept:
            past.reset_settings(model, *(verified(kept[pick(kept)], ()) for pick in (min, max)))

    def _compare(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changed = differences(then, now)
        # Release 0.1 took no digest of rows, and a run may have begun with fewer sources.
        for name, values in changed.items():
            if not (name.startswith(DATA_DIGESTS) and None in values):
                self._changes[name] = values
        if self._in_turn > 1:
            del self._changes["processes"]
        for name in set(then["trainer"]["hooks"]) - set(now["trainer"]["hooks"]):
            self._changes[f"hooks.{name}"] = [name, None]
        other_batches = [
            f"{name} was {old!r} and is {new!r}"
            for name, (old, new) in changed.items()
            if name.startswith("data.") and not name.startswith(DATA_DIGESTS)
            if name.removeprefix("data.") in then["data"]
        ]
        if other_batches:
            raise GlassrunError(
                f"The data has changed, so the run's batches cannot be made again: "
                f"{'; '.join(other_batches)}. Give it the data that it had. {WITHOUT_REPLAY}"
            )
