"""The examples of either kind of reader, under the numbers that they have in training."""

from collections.abc import Generator, Iterable, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from glassrun._core.batch import Batch
from glassrun._data.readers.loaders import load_examples
from glassrun._data.readers.reader import InputReader, reading_of
from glassrun._torch.distributed.processes import ALONE


@dataclass
class Examples:
    data: InputReader | DataLoader[Any]
    count: int
    # False for sources that come in whole batches, each of which may have a head of its own.
    may_share_classes: bool = True

    def once(self, device: torch.device) -> Generator[Batch]:
        """Rows that cannot be told apart in their batch come alone, and last."""
        data, unclear = self.data, list[int]()
        if isinstance(data, InputReader):
            batches = reading_of(data).once(ALONE, device)
        else:
            keys = BatchSampler(range(self.count), data.batch_size or 64, False)
            batches = load_examples(data, keys, device)
        with closing(batches):
            for batch in batches:
                if batch.examples is not None:
                    yield batch
                elif batch.drawn is not None:
                    unclear += batch.drawn.tolist()
        yield from self.alone(unclear, device) if unclear else ()

    def alone(self, numbers: list[int], device: torch.device) -> Generator[Batch]:
        """Each as a batch of one row. One that a loader's collate function drops is left out."""
        if isinstance(self.data, InputReader):
            batches = reading_of(self.data).alone(numbers, device)
        else:
            batches = load_examples(self.data, ([number] for number in numbers), device)
        with closing(batches):
            for number, batch in zip(numbers, batches, strict=True):
                if batch.rows:
                    yield Batch(batch.data, 1, 1, np.array([number]))


def examples_of(data: Iterable[Any]) -> Examples | None:
    """None unless they have numbers."""
    if isinstance(data, InputReader):
        reading = reading_of(data)
        is_uneven = reading.layout and reading.layout.whole_batches
        return Examples(replace(data, workers=0), len(reading.source), not is_uneven)
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return None
    takes_indices = data.batch_sampler is not None or isinstance(data.sampler, BatchSampler)
    if takes_indices and isinstance(data.dataset, Sized) and len(data.dataset):
        return Examples(data, len(data.dataset))
    return None
