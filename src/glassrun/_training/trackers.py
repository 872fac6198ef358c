"""Sends a run's settings and curves to MLflow or Weights & Biases, from a thread of their own."""

import importlib.util
import itertools
import os
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

from glassrun._runs.store import Store
from glassrun._util.errors import import_extra, log
from glassrun._util.files import read_json, write_json

TrackerName = Literal["mlflow", "wandb"]
_Point = tuple[str, Any, int]
_SECONDS_BETWEEN_SENDS, _SECONDS_TO_FINISH = 2.0, 30.0
_MOST_WAITING, _MOST_AT_ONCE = 100_000, 1000


def check_installed(name: TrackerName | None) -> None:
    if name and not importlib.util.find_spec(name):
        import_extra(name, name)


class Tracker:
    """Whatever goes wrong is logged once. Points wait, up to a limit, until they can be sent."""

    def __init__(self, name: TrackerName, store: Store, settings: Mapping[str, Any]) -> None:
        self._name, self._store, self._settings = name, store, settings
        self._points: deque[_Point] = deque(maxlen=_MOST_WAITING)
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._work, name="glassrun-tracker", daemon=True)
        self._thread.start()

    def add(self, tag: str, value: Any, step: int) -> None:
        self._points.append(
            (tag, value.detach().clone() if hasattr(value, "detach") else value, step)
        )

    def close(self) -> None:
        self._ended.set()
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            log.warning(f"{self._name} does not answer, and has not been sent the last curves.")

    def _work(self) -> None:
        client: _MLflow | _WandB | None = None
        batch: list[_Point] = []
        last = complained = False
        while not last:
            last = self._ended.is_set()
            try:
                client = client or self._connect()
                while batch or self._points:
                    count = 0 if batch else min(len(self._points), _MOST_AT_ONCE)
                    batch += [self._points.popleft() for _ in range(count)]
                    client.send([(tag, float(value), step) for tag, value, step in batch])
                    batch = []
                if last:
                    client.finish()
            except Exception as error:  # Each client has errors of its own.
                if not complained:
                    log.warning(f"{self._name} failed, and training goes on without it: {error}")
                complained = True
            self._ended.wait(_SECONDS_BETWEEN_SENDS)

    def _connect(self) -> "_MLflow | _WandB":
        """The directory keeps the run's identity there, so that a resume goes on with it."""
        file = self._store.tracking
        known = read_json(file, "Delete it to begin a new run there.") if file.exists() else {}
        kind = _MLflow if self._name == "mlflow" else _WandB
        client = kind(known.get(self._name), self._store.path.name)
        if known.get(self._name) != client.identity:
            write_json(file, known | {self._name: client.identity})
        client.describe(self._settings)
        return client


class _MLflow:
    def __init__(self, identity: str | None, name: str) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        client = self._client = self._mlflow.MlflowClient()
        if identity is None:
            group = os.environ.get("MLFLOW_EXPERIMENT_NAME", "glassrun")
            found = client.get_experiment_by_name(group)
            experiment = found.experiment_id if found else client.create_experiment(group)
            identity = client.create_run(experiment, run_name=name).info.run_id
        client.update_run(identity, "RUNNING")
        self.identity = identity

    def describe(self, settings: Mapping[str, Any]) -> None:
        """A parameter cannot be changed there, so a resume's new value becomes a tag."""
        entities, first = self._mlflow.entities, self._client.get_run(self.identity).data.params
        texts = {_plain_key(key): str(value)[:500] for key, value in settings.items()}
        new = [entities.Param(key, text) for key, text in texts.items() if key not in first]
        changed = [entities.RunTag(k, v) for k, v in texts.items() if first.get(k, v) != v]
        self._client.log_batch(self.identity, params=new, tags=changed)

    def send(self, points: list[_Point]) -> None:
        metric, now = self._mlflow.entities.Metric, int(time.time() * 1000)
        metrics = [metric(_plain_key(tag), value, now, step) for tag, value, step in points]
        self._client.log_batch(self.identity, metrics=metrics)

    def finish(self) -> None:
        self._client.set_terminated(self.identity)


class _WandB:
    def __init__(self, identity: str | None, name: str) -> None:
        self.identity = identity or uuid.uuid4().hex[:12]
        wandb = import_extra("wandb", "wandb")
        self._run = wandb.init(
            id=self.identity,
            name=name,
            project=os.environ.get("WANDB_PROJECT", "glassrun"),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        # Its own step may only grow, and a resume after a kill goes back a few.
        self._run.define_metric("*", step_metric="step")

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def send(self, points: list[_Point]) -> None:
        for step, same in itertools.groupby(points, lambda point: point[2]):
            self._run.log({tag: value for tag, value, _ in same} | {"step": step})

    def finish(self) -> None:
        self._run.finish()


def _plain_key(key: str) -> str:
    """MLflow refuses other characters, and what a path would read as another."""
    return re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", key)[:250]
