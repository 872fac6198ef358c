"""Sends a run's settings and curves to MLflow or Weights & Biases, from a thread of their own."""

import importlib.util
import itertools
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import glassrun
from glassrun._runs.store import Store
from glassrun._training.settings import TrackerName
from glassrun._util.errors import import_extra, log
from glassrun._util.files import read_json, write_json

Outcome = Literal["finished", "interrupted", "failed"]
_Point = tuple[str, Any, int]
_SECONDS_BETWEEN_SENDS, _SECONDS_TO_FINISH = 2.0, 30.0
_MOST_WAITING, _MOST_AT_ONCE = 100_000, 1000
_MLFLOW_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_WANDB_EXIT_CODES = {"finished": 0, "interrupted": 255, "failed": 1}
# The run directory that took each MLFLOW_RUN_ID, so that a sweep's trials do not share one.
_owners: dict[str, Path] = {}


def check_installed(name: TrackerName | None) -> None:
    if name and not importlib.util.find_spec(name):
        import_extra(name, name)


class Tracker:
    """Whatever goes wrong is logged once. Points wait, up to a limit, until they can be sent."""

    def __init__(self, name: TrackerName, store: Store, settings: Mapping[str, Any]) -> None:
        self._name, self._store, self._settings = name, store, settings
        self._points: deque[_Point] = deque(maxlen=_MOST_WAITING)
        self._batches: list[list[_Point]] = []  # Taken from the queue. The last goes next.
        self._outcome: Outcome | None = None
        self._reported: set[str] = set()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._work, name="glassrun-tracker", daemon=True)
        self._thread.start()

    def add(self, tag: str, value: Any, step: int) -> None:
        self._points.append(
            (tag, value.detach().clone() if hasattr(value, "detach") else value, step)
        )

    def close(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._ended.set()
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            log.warning(f"{self._name} does not answer, and has not been sent the last curves.")

    def _work(self) -> None:
        client: _MLflow | _WandB | None = None
        outcome = None
        while outcome is None:
            outcome = self._outcome
            try:
                client = client or self._connect()
                try:
                    self._send_waiting(client)
                finally:
                    if outcome:
                        client.finish(outcome)
            except Exception as error:  # Each client has errors of its own.
                self._report(f"{self._name} failed, and training goes on without it", error)
            self._ended.wait(_SECONDS_BETWEEN_SENDS)

    def _connect(self) -> "_MLflow | _WandB":
        """The directory keeps the run's identity there, so that a resume goes on with it."""
        file = self._store.tracking
        known = read_json(file, "Delete it to begin a new run there.") if file.exists() else {}
        kind = _MLflow if self._name == "mlflow" else _WandB
        client = kind(known.get(self._name), self._store.path)
        if known.get(self._name) != client.identity:
            write_json(file, known | {self._name: client.identity})
        self._is_taken(client, partial(client.describe, self._settings), "the run's settings")
        return client

    def _send_waiting(self, client: "_MLflow | _WandB") -> None:
        """A rejected batch is halved until the point at fault stands alone."""
        while self._batches or self._points:
            if not self._batches:
                count = min(len(self._points), _MOST_AT_ONCE)
                self._batches.append([self._points.popleft() for _ in range(count)])
            batch = self._batches[-1]
            half = len(batch) // 2
            what = None if half else f"a point of {batch[0][0]}"
            is_taken = self._is_taken(client, partial(client.send, batch), what)
            self._batches[-1:] = [] if is_taken or not half else [batch[half:], batch[:half]]

    def _is_taken(
        self, client: "_MLflow | _WandB", send: Callable[[], None], what: str | None
    ) -> bool:
        """False if the service rejects it while it takes other writes. In an outage it raises."""
        for _ in range(2):  # An outage may have ended between the first try and the check.
            try:
                send()
            except Exception as error:
                client.check_writable()
                reason = error
            else:
                return True
        if what:
            self._report(f"{self._name} rejected {what}, and gets the rest", reason)
        return False

    def _report(self, trouble: str, error: Exception) -> None:
        if trouble not in self._reported:
            self._reported.add(trouble)
            log.warning(f"{trouble}: {error}")


class _MLflow:
    def __init__(self, identity: str | None, run_dir: Path) -> None:
        client = self._client = import_extra("mlflow", "mlflow").MlflowClient()
        self._entities = import_extra("mlflow.entities", "mlflow")
        given = os.environ.get("MLFLOW_RUN_ID")
        if given and _owners.setdefault(given, run_dir) == run_dir:
            identity = given
        if identity is None:
            identity = client.create_run(self._experiment(), run_name=run_dir.name).info.run_id
        client.update_run(identity, "RUNNING")
        self.identity = identity

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "glassrun"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def describe(self, settings: Mapping[str, Any]) -> None:
        """A parameter cannot be changed there, so a resume's new value becomes a tag."""
        entities, first = self._entities, self._client.get_run(self.identity).data.params
        texts = {_plain_key(key): str(value)[:500] for key, value in settings.items()}
        new = [entities.Param(key, text) for key, text in texts.items() if key not in first]
        changed = [entities.RunTag(k, v) for k, v in texts.items() if first.get(k, v) != v]
        self._client.log_batch(self.identity, params=new, tags=changed)

    def send(self, points: list[_Point]) -> None:
        metric, now = self._entities.Metric, int(time.time() * 1000)
        metrics = [metric(_plain_key(tag), float(value), now, step) for tag, value, step in points]
        self._client.log_batch(self.identity, metrics=metrics)

    def check_writable(self) -> None:
        version = self._entities.RunTag("glassrun.version", glassrun.__version__)
        self._client.log_batch(self.identity, tags=[version])

    def finish(self, outcome: Outcome) -> None:
        self._client.set_terminated(self.identity, _MLFLOW_STATUSES[outcome])


class _WandB:
    def __init__(self, identity: str | None, run_dir: Path) -> None:
        self.identity = identity or uuid.uuid4().hex[:12]
        wandb = import_extra("wandb", "wandb")
        self._run = wandb.init(
            id=self.identity,
            name=run_dir.name,
            project=os.environ.get("WANDB_PROJECT", "glassrun"),
            resume="allow",
            reinit="create_new",
            # Its own record of the command and of Git's remote would not be redacted.
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True),
        )
        # Its own step may only grow, and a resume after a kill goes back a few.
        self._run.define_metric("*", step_metric="step")

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def send(self, points: list[_Point]) -> None:
        for step, same in itertools.groupby(points, lambda point: point[2]):
            self._run.log({tag: float(value) for tag, value, _ in same} | {"step": step})

    def check_writable(self) -> None:
        """Its client keeps what it cannot send yet, so an error is never an outage."""

    def finish(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=_WANDB_EXIT_CODES[outcome])


def _plain_key(key: str) -> str:
    """MLflow refuses other characters, and what a path would read as another."""
    return re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", key[:250])
