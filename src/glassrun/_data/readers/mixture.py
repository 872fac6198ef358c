"""Several named sources as one, and the weights at which a reader takes from them."""

import bisect
import copy
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from glassrun._data.readers import joining
from glassrun._data.readers.joining import Batch
from glassrun._data.readers.sources import as_source, identity_of, lengths_of, reads_batches
from glassrun._torch.nested import collate_examples
from glassrun._util.errors import GlassrunError, option, unknown_name
from glassrun._util.order import Indices
from glassrun._util.settings import checked

Weights = Mapping[str, float]
Stage = tuple[int, list[float]]  # The weights of the steps that follow this one.
_HASHED_BYTES = 256 << 10  # of each source, since there may be hundreds


class Mixture:
    """A source for `InputReader` that takes from several, each at an exact share.

        mixed = Mixture({"web": web, "code": code}, weights={"web": 3, "code": 1})
        reader = InputReader(mixed, batch_size=64)

    A weight is a share of the examples. Without `weights` it is `size ** (1 / temperature)`.
    `schedule` maps a step to the weights that follow it. With `whole_batches`, each batch comes
    from one source, so their features may differ. A batch that is a dict holds, under `key`, each
    row's source as its place in `names`. Examples are numbered through the sources in order.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        *,
        weights: Weights | None = None,
        temperature: float | None = None,
        schedule: Mapping[int, Weights] | None = None,
        whole_batches: bool = False,
        key: str | None = "source",
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(type(k) is str for k in sources)):
            raise GlassrunError('A Mixture takes sources by name: Mixture({"web": web, ...}).')
        self._take({name: _checked_source(name, one) for name, one in sources.items()})
        self._whole_batches = checked("argument", "whole_batches", whole_batches, bool)
        self._key = key
        self._weigh(weights, temperature, schedule)

    def _take(self, sources: Mapping[str, Any]) -> None:
        self.names, self._sources = tuple(sources), list(sources.values())
        self._firsts = np.cumsum([0, *map(len, self._sources)])
        self._reads_batches = all(map(reads_batches, self._sources))

    def _weigh(
        self,
        weights: Weights | None,
        temperature: float | None,
        schedule: Mapping[int, Weights] | None = None,
    ) -> None:
        if weights is not None and temperature is not None:
            raise GlassrunError(
                "A temperature makes weights from the sources' sizes. Give it or "
                f"{option('weights')}, not both."
            )
        if weights is None:
            heat = checked("argument", "temperature", temperature, PositiveFloat | None) or 1
            sizes = np.diff(self._firsts).tolist()
            first = [(size / max(sizes)) ** (1 / heat) for size in sizes]
        else:
            first = self._in_order(weights, "")
        if not isinstance(schedule, Mapping | None):
            raise GlassrunError('`schedule` maps steps to weights: {1000: {"web": 1, ...}}.')
        later = {
            checked("step of a", "schedule", step, PositiveInt): self._in_order(
                stage, f" after step {step}"
            )
            for step, stage in (schedule or {}).items()
        }
        self._stages: list[Stage] = [(0, first), *sorted(later.items())]

    def _in_order(self, weights: Weights, when: str) -> list[float]:
        if not isinstance(weights, Mapping):
            raise GlassrunError(f"Give the weights{when} by name: {dict.fromkeys(self.names, 1)}.")
        for name in (name for name in weights if name not in self.names):
            raise unknown_name(f"source in the weights{when}:", str(name), self.names)
        for name in (name for name in self.names if name not in weights):
            raise GlassrunError(
                f"The source {name!r} has no weight{when}. Give it one, or 0 to leave it out."
            )
        what = f"weight{when} of the source"
        values = [checked(what, name, weights[name], NonNegativeFloat) for name in self.names]
        if not 0 < sum(values) < math.inf:
            raise GlassrunError(
                f"The weights{when} add up to {sum(values):g}. They give no shares."
            )
        return values

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __repr__(self) -> str:
        more = f" and {len(self.names) - 6} more" * (len(self.names) > 6)
        return f"<Mixture: {len(self):,} in {', '.join(self.names[:6])}{more}>"

    def __getitem__(self, number: int) -> Any:
        source, index = self._origin(number)
        return joining.example_of(self._sources[source], index)

    def origin(self, number: int) -> tuple[str, int]:
        """The name of an example's source, and its index there."""
        source, index = self._origin(number)
        return self.names[source], index

    def locate(self, number: int) -> tuple[str, int]:
        """The source's name, with its file if it has files, and the example's number there."""
        source, index = self._origin(number)
        if not hasattr(self._sources[source], "locate"):
            return self.names[source], index
        path, record = self._sources[source].locate(index)
        return f"{self.names[source]}: {path}", record

    def batch(self, indices: Indices) -> Any:
        """The rows of these examples, in this order."""
        numbers = np.asarray(indices, np.int64)
        if not self._reads_batches:
            return self._labelled(collate_examples([self[one] for one in numbers]), numbers)
        sources = self._sources_of(numbers)
        within, used = numbers - self._firsts[sources], np.flatnonzero(np.bincount(sources))
        if len(used) == 1:
            return self._labelled(self._sources[used[0]].batch(within), numbers, sources)
        places = [np.flatnonzero(sources == source) for source in used]
        read = (self._sources[k].batch(within[at]) for k, at in zip(used, places, strict=True))
        batch = joining.joined(list(zip(places, read, strict=True)), len(numbers))
        return self._labelled(batch, numbers, sources)

    def _labelled(self, batch: Any, numbers: Indices, sources: Indices | None = None) -> Any:
        if self._key is None or not isinstance(batch, Mapping):
            return batch
        if self._key in batch:
            raise self._key_is_taken(self.origin(numbers[0])[0])
        return {**batch, self._key: self._sources_of(numbers) if sources is None else sources}

    def _key_is_taken(self, name: str) -> GlassrunError:
        return GlassrunError(
            f"The source {name!r} has a feature {self._key!r}, which is where a Mixture puts each "
            'row\'s source. Choose another place, as in Mixture(..., key="origin"), or key=None.'
        )

    def _sources_of(self, numbers: Indices) -> Indices:
        return self._firsts[1:].searchsorted(numbers, "right").astype(np.int64, copy=False)

    def _origin(self, number: int) -> tuple[int, int]:
        if not 0 <= (number := operator.index(number)) < len(self):
            raise IndexError(f"There is no example {number} in {self!r}.")
        source = bisect.bisect_right(self._firsts, number) - 1
        return source, number - int(self._firsts[source])

    # What a reader needs

    def _check_features(self) -> None:
        first: dict[str, str] = {}
        for name, source in zip(self.names, self._sources, strict=True):
            with named(name):
                found = joining.features_of(source, in_batches=self._reads_batches)
            if self._key in found:
                raise self._key_is_taken(name)
            first = first or found
            for feature in () if self._whole_batches else {**first, **found}:
                if first.get(feature) != found.get(feature):
                    raise GlassrunError(
                        f"The sources' features do not agree: {feature!r} is "
                        f"{first.get(feature, 'missing')} in {self.names[0]!r}, and "
                        f"{found.get(feature, 'missing')} in {name!r}. Make them alike, as with "
                        "the reader's `map`, or give the Mixture whole_batches=True."
                    )

    def _lengths(self) -> Indices:
        lengths = []
        for name, source in zip(self.names, self._sources, strict=True):
            with named(name):
                lengths.append(lengths_of(source))
        return np.concatenate(lengths)

    def _spans(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self._firsts.tolist())))

    def _row_bytes(self) -> int | None:
        """A row's rough size, if several batches can be read as one and then cut apart."""
        if not joining.can_be_cut(self._sources):
            return None
        rows = (self.batch(np.array([first])).values() for first in self._firsts[:-1])
        return max(sum(getattr(one, "nbytes", 64) for one in row) for row in rows)

    def _batches(self, batches: Sequence[Indices]) -> list[Batch]:
        """What `batch` gives for each, from one read of each source."""
        owners = self._sources_of(np.array([one[0] for one in batches])) * self._whole_batches
        found: dict[int, Batch] = {}
        for owner in set(owners.tolist()):
            places = np.flatnonzero(owners == owner).tolist()
            features = getattr(self._sources[owner], "features", {})
            padded = [name for name, feature in features.items() if None in feature.shape]
            whole = self.batch(np.concatenate(own := [batches[place] for place in places]))
            found.update(zip(places, joining.cut(whole, map(len, own), padded), strict=True))
        return [found[place] for place in range(len(batches))]

    # What a run stores

    def _identities(self) -> dict[str, Any]:
        return {"whole_batches": self._whole_batches} | {
            f"{what} of {name}": value
            for name, source in zip(self.names, self._sources, strict=True)
            for what, value in identity_of(source, _HASHED_BYTES).items()
        }

    def _stored(self) -> dict[str, Any]:
        (_, first), *later = self._stages
        weights = dict(zip(self.names, first, strict=True))
        return {"sources": self.names, "weights": weights, "schedule": later}

    def _as_stored(self, stored: Mapping[str, Any] | None) -> Self:
        """This mixture as an earlier attempt had it. With None, that read the first source."""
        names = stored["sources"] if stored else self.names[:1]
        for name in (name for name in names if name not in self.names):
            raise GlassrunError(f"The run read a source {name!r}, which this Mixture lacks.")
        then = copy.copy(self)
        then._take({name: self._sources[self.names.index(name)] for name in names})
        first = [stored["weights"][name] for name in names] if stored else [1.0]
        then._stages = [(0, first), *map(tuple, stored["schedule"] if stored else ())]
        return then


def _checked_source(name: str, given: Any) -> Any:
    if isinstance(given, Mixture):
        raise GlassrunError(
            f"The source {name!r} is itself a Mixture. List its sources in this one, with their "
            "weights multiplied."
        )
    with named(name):
        source = None if isinstance(given, str | bytes) else as_source(given)
    if source is None:
        raise GlassrunError(
            f"The source {name!r} needs a length and indexing, and is a {type(given).__name__}. "
            "Give Records, a dict of arrays or an indexable dataset."
        )
    if len(source) == 0:
        raise GlassrunError(f"The source {name!r} holds no examples.")
    return source


@contextmanager
def named(name: str) -> Iterator[None]:
    try:
        yield
    except GlassrunError as error:
        raise GlassrunError(f"The source {name!r}: {error}") from error
