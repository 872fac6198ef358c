"""A run's old data is kept until a new fit is under way, and put back if that is refused."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glassrun._data.datagen import former_of
from glassrun._data.own_files import data_files, manifest_in
from glassrun._data.remote import local_data_dir, sent_afterwards
from glassrun._runs.store import Store
from glassrun._util.errors import GlassrunError
from glassrun._util.folders import swap
from glassrun._util.locks import ProcessLock


@contextmanager
def replacing_data(store: Store, problem: str) -> Iterator[None]:
    _refuse_if_training(store)
    lock = _lock_of(store)
    if store.exists() and not lock.acquire():
        raise GlassrunError(f"Another fit is starting in {store.location}. Stop it first.")
    try:
        _settle(store, problem)
        try:
            yield
        finally:
            _settle(store, problem)
    finally:
        lock.release()


def recover_data(store: Store, problem: str) -> None:
    """After a fit that was killed between replacing the data and replacing the run."""
    if not _lock_of(store).is_taken():
        _settle(store, problem)


def delete_former_data(store: Store, problem: str) -> None:
    shutil.rmtree(former_of(_folder(store, problem)), ignore_errors=True)


def _settle(store: Store, problem: str) -> None:
    """Keep the data that goes with the run as it now is."""
    if not former_of(folder := _folder(store, problem)).exists():
        return
    store.refresh()
    trained_on = store.read_config()["data"].get("fingerprint") if store.exists() else None
    if trained_on and trained_on == manifest_in(folder).get("fingerprint"):
        delete_former_data(store, problem)
        return
    with sent_afterwards(store.own_data, problem):
        swap(folder, former_of(folder), data_files)


def _refuse_if_training(store: Store) -> None:
    """Our own trainer would refuse too, but only after the other's data had been replaced."""
    if store.exists():
        trainers = Store(store.location, training=True)
        try:
            trainers.claim(())
        finally:
            trainers.release()


def _folder(store: Store, problem: str) -> Path:
    return (local_data_dir(store.own_data, problem) / problem).resolve()


def _lock_of(store: Store) -> ProcessLock:
    return ProcessLock(store.path / ".fit.lock")
