"""CTranslate2 in the place of our own search, for the models that can describe themselves to it."""

import copy
import functools
import math
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from glassrun._data.text.starts import start_of
from glassrun._tasks.decoding.model import context_of, reads_source
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._torch.digests import signatures
from glassrun._util.errors import import_extra
from glassrun._util.order import derive_seed

_LONGEST_WITHOUT_CONTEXT = 4096
Rows = Sequence[Sequence[int]]


class Found(NamedTuple):
    ids: list[int]  # With its EOS, if it came to one
    log_prob: float


def suits_engine(model: nn.Module) -> bool:
    """A subclass may compute something else."""
    return "_ctranslate2_spec" in vars(type(model))


def longest_of(model: nn.Module) -> int:
    return context_of(model) or _LONGEST_WITHOUT_CONTEXT


def write_model(
    model: Any, folder: Path, tokens: Sequence[str], eos_id: int, precision: str = "float32"
) -> None:
    specs = import_extra("ctranslate2.specs", "decode")
    spec = model._ctranslate2_spec(specs, longest_of(model))
    if precision == "int8":
        specs.model_spec.visit_spec(spec, _round_to_seven_bits)
    # A name that is not among the tokens would be added to them.
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = tokens[eos_id]
    if reads_source(model):
        spec.config.decoder_start_token = tokens[start_of(model, eos_id)]
        spec.register_source_vocabulary(list(tokens))
        spec.register_target_vocabulary(list(tokens))
    else:
        spec.register_vocabulary(tokens)
    spec.validate()
    spec.save(str(folder))


def _round_to_seven_bits(layer: Any, name: str, value: Any) -> None:
    """A processor without VNNI adds two products in 16 bits, which weights of eight overflow."""
    if name.endswith("/weight") and hasattr(layer, "weight_scale"):
        largest = np.abs(value).max(axis=1)
        layer.weight_scale = 63 / np.where(largest > 1e-30, largest, np.float32(63))
        layer.weight = np.rint(value * layer.weight_scale[:, None]).astype(np.int8)


def load_model(folder: Path, translates: bool, precision: str) -> Any:
    library = import_extra("ctranslate2", "decode")
    runner = library.Translator if translates else library.Generator
    return runner(str(folder), compute_type=precision, intra_threads=torch.get_num_threads())


class Engine:
    def __init__(self, model: Any, eos_id: int, precision: str) -> None:
        self.start_id = start_of(model, eos_id)
        self._names = list(map(str, range(model.embedding.num_embeddings)))
        self._folder = tempfile.TemporaryDirectory()
        write_model(model, Path(self._folder.name), self._names, eos_id, precision)
        self._load = functools.partial(
            load_model, Path(self._folder.name), reads_source(model), precision
        )
        self._runner = self._load()

    def seeded(self, seed: int) -> "Engine":
        """CTranslate2 takes a seed only when a thread first draws, and each runner has its own."""
        import_extra("ctranslate2", "decode").set_random_seed(derive_seed("sample", seed) % 2**31)
        twin = copy.copy(self)
        twin._runner = self._load()
        return twin

    def search(
        self,
        prompts: Rows,
        sources: Rows,
        width: int,
        most: int,
        banned: Collection[int],
        options: DecodeOptions,
    ) -> list[list[Found]]:
        """A beam's worth for each line, of up to `most` tokens. The prompts are of one length."""
        name = self._names.__getitem__
        given = [list(map(name, row)) for row in sources or prompts]
        scored = options.scores or width > 1  # A beam is ranked by its scores.
        settings = {
            "beam_size": width,
            "num_hypotheses": width,
            "length_penalty": 0,  # Its formula is not ours, so we rank what it finds.
            "suppress_sequences": [[name(token)] for token in banned],
            "return_scores": scored,
            "return_end_token": True,
        }
        if options.sampling:
            settings |= {
                "sampling_topk": min(options.top_k, len(self._names)),
                "sampling_topp": options.top_p,
            }
            settings |= {"sampling_temperature": options.temperature or 1}
        if sources:
            settings |= {"max_input_length": 0, "min_decoding_length": 0}
            results = self._runner.translate_batch(given, max_decoding_length=most, **settings)
            found = [[list(map(int, row)) for row in one.hypotheses] for one in results]
        else:
            settings |= {"include_prompt_in_result": False}
            results = self._runner.generate_batch(given, max_length=most, **settings)
            found = [one.sequences_ids for one in results]
        scores = (one.scores if scored else [math.nan] for one in results)
        return [list(map(Found, ids, own)) for ids, own in zip(found, scores, strict=True)]


def engine_for(model: nn.Module, eos_id: int, precision: str) -> Engine:
    """Converting takes longer than a request or a batch does, so the last one is kept."""
    weights = tuple(signatures(list(model.parameters())))
    ids = eos_id, start_of(model, eos_id)
    made = _slot(weights, context_of(model), ids, precision, torch.get_num_threads())
    made[:] = made or [Engine(model, eos_id, precision)]
    return made[0]


@functools.lru_cache(1)
def _slot(*key: object) -> list[Engine]:
    return []
