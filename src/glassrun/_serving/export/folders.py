"""The formats that are folders: Hugging Face's own layout, and CTranslate2's."""

import functools
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from glassrun._data.text.starts import start_of
from glassrun._serving.export.hugging_face import MERGING_TOLERANCE, check_answers
from glassrun._serving.export.interface import Served
from glassrun._serving.writers import ChatWriter
from glassrun._tasks.chats import ChatTask
from glassrun._tasks.decoding import engine
from glassrun._tasks.decoding.model import reads_source
from glassrun._util.errors import GlassrunError
from glassrun._util.files import local_path, make_folder, sync_directory
from glassrun._util.folders import staging_of

Check = Callable[..., float]
_TOLERANCE = 1e-3  # Of a token's log-probability


def _hugging_face(served: Served, path: Path, check: Check, *, adapter: bool = False) -> float:
    model: Any = served.model
    if not hasattr(model, "save_adapter" if adapter else "save_pretrained"):
        name = "peft" if adapter else "huggingface"
        raise GlassrunError(f"Only a pretrained model that writes text can be exported as {name}.")
    with staged(path) as staging:
        if adapter:
            model.save_adapter(staging, getattr(served.task.hparams, "pretrained", None))
        else:
            model.save_pretrained(staging)
        loaded = (model.from_adapter if adapter else model.from_pretrained)(staging).eval()
        if isinstance(served.task, ChatTask):
            check_answers(ChatWriter(model, served.task), loaded.model, staging)
        return check(Served(loaded, served.task, served.names), MERGING_TOLERANCE)


def _ctranslate2(served: Served, path: Path, check: Check) -> float:
    """It gives no logits, so the check compares how it scores some random tokens."""
    model, vocabulary = served.model, getattr(served.task, "vocabulary", None)
    if vocabulary is None or not engine.suits_engine(model):
        raise GlassrunError("Only a run of attention_lm or transformer exports as ctranslate2.")
    length, translates = min(12, engine.longest_of(model)), reads_source(model)
    source, target = np.random.default_rng(0).integers(len(vocabulary), size=(2, length)).tolist()
    tokens = torch.tensor([[start_of(model, vocabulary.eos_id), *target]])
    sources = (torch.tensor([source]), torch.tensor([length])) if translates else ()
    expected = model(tokens[:, :-1], *sources).log_softmax(2).gather(2, tokens[:, 1:, None])
    given = (source, target[:-1]) if translates else (tokens[0].tolist(),)
    with staged(path) as staging:
        engine.write_model(model, staging, vocabulary.tokens, vocabulary.eos_id)
        vocabulary.save(staging / "glassrun-vocabulary.json")
        runner = engine.load_model(staging, translates, "float32")
        (found,) = runner.score_batch(*([[vocabulary.tokens[n] for n in row]] for row in given))
        gap = float(np.abs(expected.flatten()[:-1].numpy() - found.log_probs[: length - 1]).max())
        if not gap <= _TOLERANCE:
            raise GlassrunError(f"The export fails its check: it is off by {gap:.2g}.")
        return gap


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """The folder appears only once the block has filled it, and checked what it holds."""
    path = local_path(path).resolve()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise GlassrunError(f"{path} already holds something. Name a new folder.")
    make_folder(path.parent)
    shutil.rmtree(staging := staging_of(path), ignore_errors=True)
    try:
        staging.mkdir()
        yield staging
        for file in filter(Path.is_file, staging.iterdir()):
            file.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask.
        if path.exists():
            shutil.copymode(path, staging)
            path.rmdir()
        staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    sync_directory(staging.parent)


FOLDERS: dict[str, Callable[[Served, Path, Check], float]] = {
    "huggingface": _hugging_face,
    "peft": functools.partial(_hugging_face, adapter=True),
    "ctranslate2": _ctranslate2,
}
