"""A sweep's folder and its Optuna study: which trial a worker takes next."""

import math
import random
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from glassrun._experiments.tune.ranges import Range
from glassrun._runs.monitor import Monitor
from glassrun._runs.store import Store
from glassrun._runs.sweep_files import SWEEP_DATABASE, TRIAL
from glassrun._util.errors import GlassrunError, import_extra, log
from glassrun._util.files import write_json
from glassrun._util.locks import SharedLock, holding, wait_for_signs_of_life
from glassrun._util.order import derive_seed
from glassrun._util.redaction import redacted

Trial = Any  # of Optuna
_TRIALS_BEFORE_PRUNING = 3
_CONNECTION_ATTEMPTS = 3


class Sweep:
    """A trial's `outcome` is complete, pruned, diverged, refused or withdrawn."""

    def __init__(self, folder: Path, ranges: Mapping[str, Range], cleanup: ExitStack) -> None:
        if Store(folder).exists():
            raise GlassrunError(f"{folder} holds a run. A sweep needs a folder of its own.")
        self.folder, self.ranges, self._cleanup = folder, ranges, cleanup
        self._turn = folder / ".sweep.lock"
        self._optuna = import_extra("optuna", "tune")
        cleanup.callback(self._optuna.logging.set_verbosity, self._optuna.logging.get_verbosity())
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)

    def open(
        self, url: str | None, name: str, monitor: Monitor, settings: Mapping[str, str]
    ) -> None:
        """Create the study, or join one that has the same `settings`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = redacted(settings)
        with holding(SharedLock(self._turn)):
            self._storage = self._connect(url)
            is_stored = name in self._optuna.get_all_study_names(self._storage)
            monitor.check_direction(settings["monitor"], is_stored=is_stored)
            self._study = self._optuna.create_study(
                storage=self._storage,
                study_name=name,
                direction="maximize" if monitor.sign > 0 else "minimize",
                pruner=self._optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING),
                load_if_exists=True,
            )
            if "settings" not in self._study.user_attrs:
                self._study.set_user_attr("settings", settings)
        stored = redacted(self._study.user_attrs["settings"])
        stored = {k: v for k, v in settings.items() if v == "None"} | stored  # Hparams added since.
        if changed := [k for k in {**stored, **settings} if stored.get(k) != settings.get(k)]:
            lines = "".join(f"\n  {k}: {stored.get(k)} -> {settings.get(k)}" for k in changed)
            raise GlassrunError(
                f"The sweep cannot go on, because these settings have changed:{lines}\n"
                f"Change them back, or choose a new folder{' and study' * bool(url)}."
            )

    def run_dir(self, number: int) -> Path:
        return self.folder / f"trial-{number:04}"

    @property
    def trials(self) -> list[Any]:
        return list(self._study.get_trials(deepcopy=False))

    @property
    def best(self) -> Any:
        complete = any(trial.state.name == "COMPLETE" for trial in self.trials)
        return self._study.best_trial if complete else None

    @contextmanager
    def next_trial(self, budget: int, seed: int) -> Iterator[tuple[Trial, dict[str, Any]] | None]:
        """A trial that a dead worker left, or else a new one, with its values."""
        begun = (one.number for one in self.trials if one.state.name == "RUNNING")
        locks = {number: self._lock(number) for number in begun if self.run_dir(number).is_dir()}
        wait_for_signs_of_life(locks.values())  # Before its turn, so that no other waits too.
        while True:
            with ExitStack() as held:
                with holding(SharedLock(self._turn)):
                    trial = self._abandoned(locks, held) or self._new(budget, held)
                    values = None if trial is None else self._suggest(trial, seed)
                if trial is None or values:
                    yield (trial, values) if values else None
                    return

    def _suggest(self, trial: Trial, seed: int) -> dict[str, Any] | None:
        """Its values, unless another trial has them: workers in other folders take no turns."""
        # Seeded by its number, a trial does not depend on when the sweep was killed.
        own_seed = derive_seed("trial", seed, trial.number) % 2**32
        self._study.sampler = self._sampler(trial.number, own_seed)
        values = {k: one.suggest(trial, k) for k, one in self.ranges.items()}
        if frozenset(trial.params.items()) not in self._tried(but=trial.number):
            return values
        trial.set_user_attr("outcome", "withdrawn")
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        return None

    def finish(self, trial: Trial, outcome: str, value: float | None) -> None:
        trial.set_user_attr("outcome", outcome)
        write_json(self.run_dir(trial.number) / TRIAL, {"outcome": outcome})
        if outcome == "complete":
            self._study.tell(trial, value)
        else:  # The sampler steers away from pruned trials, and learns nothing from failed ones.
            self._study.tell(trial, state=self._optuna.trial.TrialState.PRUNED)

    def _sampler(self, number: int, seed: int) -> Any:
        """TPE likes to repeat itself among few choices. A repeat walks on to an untried point."""
        sampler = self._optuna.samplers.TPESampler(seed=seed)
        if self._combinations == math.inf:
            return sampler
        scratch = self._optuna.create_study(direction=self._study.direction, sampler=sampler)
        scratch.add_trials([one for one in self.trials if one.state.is_finished()])
        proposal, rng, tried = scratch.ask(), random.Random(seed), self._tried(but=number)
        for name, one in self.ranges.items():
            one.suggest(proposal, name)
        params = proposal.params
        while frozenset(params.items()) in tried and len(tried) < self._combinations:
            name = rng.choice(sorted(params))
            params[name] = rng.choice(self.ranges[name].points or ())
        with warnings.catch_warnings(action="ignore"):  # Optuna calls it experimental.
            return self._optuna.samplers.PartialFixedSampler(
                params, self._optuna.samplers.RandomSampler()
            )

    @property
    def _combinations(self) -> float:
        sizes = (len(one.points) if one.points else math.inf for one in self.ranges.values())
        return math.prod(sizes)

    def _tried(self, but: int | None = None) -> set[frozenset[Any]]:
        whole = (one for one in self.trials if len(one.params) == len(self.ranges))
        taken = (one for one in whole if one.user_attrs.get("outcome") != "withdrawn")
        return {frozenset(one.params.items()) for one in taken if one.number != but}

    def _abandoned(self, locks: Mapping[int, SharedLock], held: ExitStack) -> Trial | None:
        for number, lock in locks.items():
            if not lock.is_taken() and lock.acquire():
                held.callback(lock.release)
                if self.trials[number].state.is_finished():
                    continue  # Its worker finished it after the list was read.
                log.info(f"Trial {number} was left unfinished, and goes on.")
                study = self._storage.get_study_id_from_name(self._study.study_name)
                key = self._storage.get_trial_id_from_study_id_trial_number(study, number)
                return self._optuna.Trial(self._study, key)
        return None

    def _new(self, budget: int, held: ExitStack) -> Trial | None:
        trials = self.trials
        outcomes = [one.user_attrs.get("outcome") for one in trials if one.params]
        if sum(outcome not in ("refused", "withdrawn") for outcome in outcomes) >= budget:
            return None
        if len(self._tried()) >= self._combinations:
            log.info(f"All {self._combinations} combinations have been tried, so the sweep ends.")
            return None
        if (taken := self.run_dir(len(trials))).exists():
            raise GlassrunError(
                f"{taken} is a trial of another study. Give the storage that this folder was "
                "used with, or choose a new folder."
            )
        trial = self._study.ask()
        self.run_dir(trial.number).mkdir()
        held.enter_context(holding(self._lock(trial.number)))
        return trial

    def _lock(self, number: int) -> SharedLock:
        """It ends with its process, which is how others know that a worker has died."""
        return SharedLock(self.run_dir(number) / ".trial.lock")

    def _connect(self, url: str | None) -> Any:
        sqlalchemy = import_extra("sqlalchemy", "tune")
        path = (self.folder / SWEEP_DATABASE).absolute()
        own = sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()
        for attempt in range(_CONNECTION_ATTEMPTS):
            time.sleep(attempt / 4)  # Workers that start together race to create the tables.
            try:
                storage = self._optuna.storages.RDBStorage(url or own)
            except (sqlalchemy.exc.SQLAlchemyError, ImportError, ValueError) as error:
                cause = str(error.__cause__ or error).splitlines()[0]
            else:
                self._cleanup.callback(storage.engine.dispose)
                return storage
        if url is None:
            raise GlassrunError(f"Cannot open the sweep's database, {path}: {cause}")
        # The URL may hold a password, so it is not repeated.
        raise GlassrunError(
            f"Cannot open the storage: {cause}\nIt needs a database URL, such as "
            "postgresql://user@host/name or sqlite:///file.db, and that database's driver."
        )
