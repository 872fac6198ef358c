"""Which of a user's columns are inputs, which is the label, and what its values mean."""

import bisect
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from glassrun._data.distinct import each_of
from glassrun._data.kinds import Batch, Unlabelled
from glassrun._data.labelled import Classification, MultiLabel, Regression
from glassrun._data.notation import MISSING, Spellings, usual_spellings
from glassrun._data.split_names import split_named_in
from glassrun._data.splits import OwnData
from glassrun._util.errors import GlassrunError, log, option, unknown_name, warn
from glassrun.records import Feature

MAX_CLASSES = 100_000
MAX_CATEGORIES = 1000
_FEW_CLASSES = 20
_LABELS = ("label", "labels", "image/class/label", "target", "targets", "class", "y")


class Tally:
    """Counts distinct values, until there are more than `limit`."""

    def __init__(self, limit: int) -> None:
        self.counts: Counter[Any] = Counter()
        self._limit = limit

    @property
    def overflowed(self) -> bool:
        return len(self.counts) > self._limit

    def add(self, values: NDArray[Any]) -> None:
        if not self.overflowed:
            self.counts.update(values.ravel().tolist())

    def keep_usual_spellings(self, name: str) -> None:
        if self.overflowed:
            return
        known, counts = Spellings(usual_spellings(self.counts)), Counter[Any]()
        for text, count in self.counts.items():
            counts[known(text)] += count
        if others := sorted(self.counts.keys() - counts.keys()):
            log.info(
                f"In {name!r}, a rare spelling such as {others[0]!r:.40} counts as "
                f"{known(others[0])!r:.40}. {option('categorical', name)} keeps them apart."
            )
        self.counts = counts

    def looks_like_categories(self) -> bool:
        """Identifiers and free text hardly ever repeat."""
        return not self.overflowed and len(self.counts) <= max(10, 0.8 * self.counts.total())


def tallied(batches: Iterable[Batch], names: Collection[str], limit: int) -> dict[str, Tally]:
    tallies = {name: Tally(limit) for name in names}
    for batch in batches:
        for name, tally in tallies.items():
            tally.add(batch[name])
    return tallies


def joined(labels: Mapping[str, Tally]) -> Tally:
    total = Tally(MAX_CLASSES)
    for tally in labels.values():
        total.counts += tally.counts
    return total


def class_name(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def first_few(values: Sequence[Any]) -> str:
    return ", ".join(f"{class_name(v)!r:.40}" for v in values[:6]) + ", ..." * (len(values) > 6)


@dataclass(kw_only=True)
class OwnColumns(OwnData):
    """Named columns, of which `label` is to be predicted from `inputs`: by default, the rest."""

    label: str | None = None
    """What to predict. A table takes several, as A,B. Default: label, target, class or y."""
    inputs: tuple[str, ...] = ()
    """What to predict from, as A,B. Default: all the rest."""
    ignore: tuple[str, ...] = ()
    """What to leave out, as A,B."""
    task: Literal["classification", "regression", "unlabelled"] | None = None
    """Default: classification for words, and for a few whole numbers that repeat."""

    _inputs_are_inferred = True

    def _choose(self, what: str, names: Collection[str]) -> tuple[list[str], list[str]]:
        """The labels and the candidates for inputs."""
        by_lower = {name.lower(): name for name in names}
        usual = [by_lower[name] for name in _LABELS if name in by_lower][:1]
        labels = (
            list(dict.fromkeys(self._named(what, [self.label], names))) if self.label else usual
        )
        if not labels and self.task not in (None, "unlabelled"):
            shown = ", ".join([*names][:100]) + ", ..." * (len(names) > 100)
            raise GlassrunError(f"Name the {what} to predict with {option('label')}: {shown}.")
        left_out = {*labels, *self._named(what, self.ignore, names)}
        inputs = self._named(what, self.inputs, names) or names
        return [] if self.task == "unlabelled" else labels, [n for n in inputs if n not in left_out]

    def _choose_one(self, what: str, names: Collection[str]) -> tuple[str | None, list[str]]:
        labels, inputs = self._choose(what, names)
        if len(labels) > 1:
            raise GlassrunError(
                f"{option('label')} names {len(labels)} {what}s, and this source takes one. "
                f"Store the targets side by side in one {what}."
            )
        return next(iter(labels), None), inputs

    def _named(self, what: str, given: Sequence[str], names: Collection[str]) -> list[str]:
        """The names that a flag gives, one by one or with commas."""
        by_lower = {name.lower(): name for name in names}
        chosen = []
        for text in [given] if isinstance(given, str) else given:
            for name in [text] if text in names else map(str.strip, text.split(",")):
                if name.lower() not in by_lower and split_named_in(name)[1] in names:
                    name = split_named_in(name)[1]  # y_train, where the arrays go by y
                if name.lower() not in by_lower:
                    raise unknown_name(f"{what} in {self.source}:", name, names)
                chosen.append(name if name in names else by_lower[name.lower()])
        return chosen

    def _leave_out_withheld(self, tallies: dict[str, Tally], given: dict[str, Any]) -> None:
        """The splits with no labels, or only -1, which is how TFDS and others withhold them."""
        marks = {-1} - tallies["train"].counts.keys()
        for split in ("eval", "test"):
            if split in given and tallies[split].counts.keys() <= marks:
                del tallies[split]
                self._leave_out(split, given)

    def _classes(self, label: str, tallies: Mapping[str, Tally]) -> list[Any] | None:
        """The distinct labels of all splits in order if they are classes; None for regression."""
        labels = joined(tallies)
        values = sorted(labels.counts)
        if not values:
            raise GlassrunError(f"No example in {self.source} has a value for {label!r}.")
        is_text = isinstance(values[0], str | bytes)
        if self.task == "regression" and is_text:
            raise GlassrunError(f"Regression needs numbers, and {label!r} holds {values[0]!r}.")
        if not (is_text or self._numbers_are_classes(labels)):
            return None
        if labels.overflowed:
            raise GlassrunError(f"{label!r} has more than the limit of {MAX_CLASSES:,} classes.")
        if len(values) == 1:
            raise GlassrunError(f"{label!r} is always {values[0]!r}: there is nothing to learn.")
        if any(value != value for value in values):
            raise GlassrunError(f"{label!r} holds NaN, which is no class. Remove those examples.")
        if marks := [value for value in values if class_name(value).lower() in MISSING]:
            warn(
                f"{label!r} has classes that may mean a missing label: {first_few(marks)}. "
                "If they do, remove those examples, or in a table empty those cells."
            )
        _warn_of_case(label, values)
        if len(values) > max(20, labels.counts.total() / 2):
            warn(
                f"{label!r} has {len(values):,} classes in {labels.counts.total():,} examples, too "
                "few of each to learn from. Dates, identifiers and free text make no classes."
            )
        if unseen := [value for value in values if value not in tallies["train"].counts]:
            warn(f"{label!r} has classes with no training example: {first_few(unseen)}.")
        return values

    def _numbers_are_classes(self, labels: Tally) -> bool:
        return self.task == "classification" if self.task else _look_like_classes(labels)

    def _categories(self, tallies: Mapping[str, Tally], forced: Collection[str]) -> dict[str, Any]:
        """The categories of those text inputs that have some. The others are reported."""
        categories = {}
        for name, tally in tallies.items():
            if tally.looks_like_categories() or (name in forced and not tally.overflowed):
                categories[name] = tuple(sorted(map(class_name, tally.counts)))
                _warn_of_case(name, categories[name])
            else:
                warn(
                    f"{name!r} is left out: its text seldom repeats, or has more than "
                    f"{MAX_CATEGORIES:,} values. Pass {option('ignore', name)} to silence this."
                )
        return categories

    def _set_kind(
        self,
        inputs: Mapping[str, Feature],
        label: str | None,
        label_feature: Feature,
        classes: Sequence[Any] | None,
        targets: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if not inputs:
            raise GlassrunError(
                f"{self.source} has no usable input. Check {option('inputs')} and "
                f"{option('ignore')}."
            )
        self.features = {**inputs, **({label: label_feature} if label else {})}
        names = tuple(inputs) if len(inputs) > 1 else next(iter(inputs))
        if label is None:
            self.kind = Unlabelled(names, **options)
            said = f"No label (name one with {option('label')})"
        elif classes is None:
            self.kind = Regression(names, label, targets=tuple(targets), **options)
            otherwise = f" (or pass {option('task', 'classification')})"
            said = f"Regression on {label!r}{otherwise * (not label_feature.shape)}"
        else:
            kind = MultiLabel if label_feature.shape else Classification
            self.kind = kind(names, label, tuple(map(class_name, classes)), **options)
            said = (
                f"{'Multi-label classification' if label_feature.shape else 'Classification'} of "
                f"{label!r} into {len(classes)} classes ({first_few(classes)})"
            )
        log.info(f"{said}, from {', '.join([*inputs][:12])}{', ...' * (len(inputs) > 12)}.")


def _warn_of_case(name: str, values: Iterable[Any]) -> None:
    spellings: dict[str, list[str]] = {}
    for text in map(class_name, values):
        spellings.setdefault(text.casefold(), []).append(text)
    if alike := [text for texts in spellings.values() if len(texts) > 1 for text in texts]:
        warn(
            f"{name!r} has values that differ only in case, and are kept apart: "
            f"{first_few(alike)}. If they mean the same, write them one way."
        )


def _look_like_classes(labels: Tally) -> bool:
    """Whole numbers that repeat, and are few or count up from 0 or 1."""
    values = labels.counts.keys()
    if labels.overflowed or not all(float(value).is_integer() for value in values):
        return False
    dense = min(values) in (0, 1) and max(values) <= 1.1 * len(values)
    repeat = labels.counts.total() >= 2 * len(values) or len(values) <= 2
    return repeat and (dense or len(values) <= _FEW_CLASSES)


def examples(batches: Iterable[Batch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        columns = [values.tolist() if values.ndim == 1 else values for values in batch.values()]
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))


def class_positions(values: NDArray[Any], classes: Sequence[Any]) -> NDArray[np.int64]:
    if values.dtype == object:
        return each_of(values, lambda value: bisect.bisect_left(classes, value), np.int64)
    # The classes are those of all splits, and need not fit the type in which this one is stored.
    known = np.array(classes)
    return np.searchsorted(known, values).astype(np.int64)
