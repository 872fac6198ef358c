"""A mixture whose sources lie end to end in one source already."""

from collections.abc import Mapping
from typing import Any

from glassrun._data.readers.joining import example_of
from glassrun._data.readers.mixture import Mixture
from glassrun._data.readers.sources import lengths_of, reads_batches
from glassrun._util.order import Indices


class Spans(Mixture):
    """It only decides the order, so that whatever reads `whole` by number works unchanged."""

    def __init__(self, whole: Any, sizes: Mapping[str, int]) -> None:
        self._whole = whole
        super().__init__({name: range(size) for name, size in sizes.items()}, key=None)

    def _take(self, sources: Mapping[str, Any]) -> None:
        super()._take(sources)
        self._reads_batches = reads_batches(self._whole)

    def __getitem__(self, number: int) -> Any:
        return example_of(self._whole, number)

    def batch(self, indices: Indices) -> Any:
        return self._whole.batch(indices) if self._reads_batches else super().batch(indices)

    def locate(self, number: int) -> tuple[str, int]:
        if not hasattr(self._whole, "locate"):
            return self.origin(number)
        path, record = self._whole.locate(number)
        return f"{self.origin(number)[0]}: {path}", record

    def _check_features(self) -> None:
        pass

    def _lengths(self) -> Indices:
        return lengths_of(self._whole)[: len(self)]
