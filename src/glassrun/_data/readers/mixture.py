"""Several named sources as one, and the weights at which a reader takes from them."""

import bisect
import copy
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from glassrun._data.readers import joining
from glassrun._data.readers.joining import Batch
from glassrun._data.readers.sources import (
    as_source,
    identity_of,
    lengths_of,
    reads_ahead,
    reads_batches,
)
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
        own = [_checked_source(name, one) for name, one in sources.items()]
        whole_batches = checked("argument", "whole_batches", whole_batches, bool)
        layout = Layout(tuple(sources), own, whole_batches, key)
        self._layout = layout.weighed(weights, temperature, schedule)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the sources, in order."""
        return self._layout.names

    @property
    def _sources(self) -> list[Any]:
        return self._layout.sources

    @property
    def _reads_batches(self) -> bool:
        return self._layout.reads_batches

    def __len__(self) -> int:
        return int(self._layout.firsts[-1])

    def __repr__(self) -> str:
        more = f" and {len(self.names) - 6} more" * (len(self.names) > 6)
        return f"<Mixture: {len(self):,} in {', '.join(self.names[:6])}{more}>"

    def __getitem__(self, number: int) -> Any:
        return self._layout[number]

    def origin(self, number: int) -> tuple[str, int]:
        """The name of an example's source, and its index there."""
        source, index = self._layout.origin(number)
        return self.names[source], index

    def locate(self, number: int) -> tuple[str, int]:
        """The source's name, with its file if it has files, and the example's number there."""
        source, index = self._layout.origin(number)
        whole = self._layout.whole
        holder, place = (self._sources[source], index) if whole is None else (whole, number)
        if not hasattr(holder, "locate"):
            return self.names[source], index
        path, record = holder.locate(place)
        return f"{self.names[source]}: {path}", record

    def batch(self, indices: Indices) -> Any:
        """The rows of these examples, in this order."""
        numbers = np.asarray(indices, np.int64)
        if not self._reads_batches:
            batch = collate_examples([self[one] for one in numbers])
            return self._layout.labelled(batch, self._layout.sources_of(numbers))
        return self._layout.batch(numbers)


def layout_of(source: object) -> "Layout | None":
    return source._layout if isinstance(source, Mixture) else None


def with_layout(mixture: Mixture, layout: "Layout") -> Mixture:
    other = copy.copy(mixture)
    other._layout = layout
    return other


@dataclass(eq=False)
class Layout:
    """How a mixture numbers and weighs its sources: what a reader needs, and a run stores."""

    names: tuple[str, ...]
    sources: list[Any]
    whole_batches: bool
    key: str | None
    stages: Sequence[Stage] = ()
    # A source in which the others lie end to end already. They then only give their sizes.
    whole: Any = None

    def __post_init__(self) -> None:
        self.firsts = np.cumsum([0, *map(len, self.sources)])
        read = self.sources if self.whole is None else [self.whole]
        self.reads_batches = all(map(reads_batches, read))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_as_one"}

    def __getitem__(self, number: int) -> Any:
        source, index = self.origin(number)
        if self.whole is not None:
            return joining.example_of(self.whole, number)
        return joining.example_of(self.sources[source], index)

    def weighed(
        self,
        weights: Weights | None,
        temperature: float | None,
        schedule: Mapping[int, Weights] | None = None,
    ) -> Self:
        if weights is not None and temperature is not None:
            raise GlassrunError(
                "A temperature makes weights from the sources' sizes. Give it or "
                f"{option('weights')}, not both."
            )
        if weights is None:
            heat = checked("argument", "temperature", temperature, PositiveFloat | None) or 1
            sizes = np.diff(self.firsts).tolist()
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
        return replace(self, stages=[(0, first), *sorted(later.items())])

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

    def batch(self, numbers: Indices) -> Any:
        """Of sources that read whole batches."""
        if self.whole is not None:
            return self.whole.batch(numbers)
        self.origin(numbers.min(initial=0))  # No source may count from its end.
        sources = self.sources_of(numbers)
        if self._as_one is not None:
            return self.labelled(self._as_one.batch(numbers), sources)
        parts = [(at, one.batch(within)) for one, at, within in self._dealt(numbers, sources)]
        batch = parts[0][1] if len(parts) == 1 else joining.joined(parts, len(numbers))
        return self.labelled(batch, sources)

    def reads_ahead(self) -> bool:
        return any(map(reads_ahead, self.sources if self._as_one is None else [self._as_one]))

    def read_ahead(self, numbers: Indices) -> None:
        if self._as_one is not None:
            self._as_one.read_ahead(numbers)
        else:
            for source, _, within in self._dealt(numbers, self.sources_of(numbers)):
                if reads_ahead(source):
                    source.read_ahead(within)

    @functools.cached_property
    def _as_one(self) -> Any:
        return joining.as_one(self.sources) if self.whole is None else self.whole

    def _dealt(self, numbers: Indices, sources: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
        """Each source that holds some of these examples, their places, and its own numbers."""
        within = numbers - self.firsts[sources]
        for source in np.flatnonzero(np.bincount(sources)):
            places = np.flatnonzero(sources == source)
            yield self.sources[source], places, within[places]

    def labelled(self, batch: Any, sources: Indices) -> Any:
        if self.key is None or not isinstance(batch, Mapping):
            return batch
        if self.key in batch:
            raise self._key_is_taken(self.names[sources[0]])
        return {**batch, self.key: sources}

    def _key_is_taken(self, name: str) -> GlassrunError:
        return GlassrunError(
            f"The source {name!r} has a feature {self.key!r}, which is where a Mixture puts each "
            'row\'s source. Choose another place, as in Mixture(..., key="origin"), or key=None.'
        )

    def sources_of(self, numbers: Indices) -> Indices:
        return self.firsts[1:].searchsorted(numbers, "right").astype(np.int64, copy=False)

    def origin(self, number: int) -> tuple[int, int]:
        if not 0 <= (number := operator.index(number)) < self.firsts[-1]:
            raise IndexError(f"There is no example {number} among {self.firsts[-1]:,}.")
        source = bisect.bisect_right(self.firsts, number) - 1
        return source, number - int(self.firsts[source])

    def check_features(self) -> None:
        first: dict[str, str] = {}
        for name, source in zip(self.names, self.sources, strict=True):
            with named(name):
                found = joining.features_of(source, in_batches=self.reads_batches)
            if self.key in found:
                raise self._key_is_taken(name)
            first = first or found
            for feature in () if self.whole_batches else {**first, **found}:
                if first.get(feature) != found.get(feature):
                    raise GlassrunError(
                        f"The sources' features do not agree: {feature!r} is "
                        f"{first.get(feature, 'missing')} in {self.names[0]!r}, and "
                        f"{found.get(feature, 'missing')} in {name!r}. Make them alike, as with "
                        "the reader's `map`, or give the Mixture whole_batches=True."
                    )

    def lengths(self) -> Indices:
        if self.whole is not None:
            return lengths_of(self.whole)[: self.firsts[-1]]
        lengths = []
        for name, source in zip(self.names, self.sources, strict=True):
            with named(name):
                lengths.append(lengths_of(source))
        return np.concatenate(lengths)

    def spans(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.firsts.tolist())))

    def row_bytes(self) -> int | None:
        """A row's rough size, if several batches can be read as one and then cut apart."""
        if not joining.can_be_cut(self.sources):
            return None
        rows = (self.batch(np.array([first])).values() for first in self.firsts[:-1])
        return max(sum(getattr(one, "nbytes", 64) for one in row) for row in rows)

    def batches(self, batches: Sequence[Indices]) -> list[Batch]:
        """What `batch` gives for each, as tensors, from one read of each source."""
        if not self.whole_batches or self._as_one is not None:
            return self._cut(batches, 0)
        owners = self.sources_of(np.array([one[0] for one in batches]))
        found: dict[int, Batch] = {}
        for owner in set(owners.tolist()):
            places = np.flatnonzero(owners == owner).tolist()
            found.update(zip(places, self._cut([batches[at] for at in places], owner), strict=True))
        return [found[place] for place in range(len(batches))]

    def _cut(self, batches: Sequence[Indices], source: int) -> list[Batch]:
        """These batches all have the features of that source."""
        features = getattr(self.sources[source], "features", {})
        padded = [name for name, feature in features.items() if None in feature.shape]
        return joining.cut(self.batch(np.concatenate(batches)), map(len, batches), padded)

    def identities(self) -> dict[str, Any]:
        return {"whole_batches": self.whole_batches} | {
            f"{what} of {name}": value
            for name, source in zip(self.names, self.sources, strict=True)
            for what, value in identity_of(source, _HASHED_BYTES).items()
        }

    def stored(self) -> dict[str, Any]:
        (_, first), *later = self.stages
        weights = dict(zip(self.names, first, strict=True))
        return {"sources": self.names, "weights": weights, "schedule": later}

    def as_stored(self, stored: Mapping[str, Any] | None) -> Self:
        """This mixture as an earlier attempt had it. With None, that read the first source."""
        names = stored["sources"] if stored else self.names[:1]
        for name in (name for name in names if name not in self.names):
            raise GlassrunError(f"The run read a source {name!r}, which this Mixture lacks.")
        sources = [self.sources[self.names.index(name)] for name in names]
        first = [stored["weights"][name] for name in names] if stored else [1.0]
        stages = [(0, first), *map(tuple, stored["schedule"] if stored else ())]
        return replace(self, names=tuple(names), sources=sources, stages=stages)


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
