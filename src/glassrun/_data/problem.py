"""The base class of a data set's definition."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from glassrun._data.info import HoldOut
from glassrun._data.kinds import Kind
from glassrun._data.origins import Origins
from glassrun._util.files import StrPath
from glassrun._util.names import add
from glassrun.records import Feature


class Encoded(list[bytes]):
    """One example or more, as records."""


class Problem:
    """The definition of a data set: subclass it, describe the features, and yield the examples.

        class Points(Problem):
            features = {"x": Feature("float32", (4,))}

            def generate(self, split):
                for row in np.load(f"{split}.npy"):
                    yield {"x": row}

    Pass an instance to `datagen`, which calls `generate` for each of `splits` and stores the
    examples. `name` is the data's folder, and defaults to the class's name in snake case. Set
    `kind`, such as `Classification`, to get a default loss and metrics. If the problem is
    registered, the arguments of its constructor become flags of `glassrun datagen`.
    """

    name: str
    features: Mapping[str, Feature]
    kind: Kind | None = None
    splits: Sequence[str] = ("train", "eval")
    _inputs_are_inferred = False  # Then nobody has checked that they are fair to predict from.

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def prepare(self, assets: Path) -> None:
        """Override this to download or scan the data, and to set `features`, `kind` or `splits`.

        It runs once, before those are read. Files that it writes into the folder `assets`, such as
        a vocabulary, are kept with the data and copied into each run.
        """

    def prepare_together(self, problems: Sequence["Problem"]) -> None:
        """Override this to share something, such as a vocabulary, with other problems.

        When one call of `datagen` is given several problems that override it, it is called on each
        before any `prepare`, with all of them as `problems`. If one changes, all are made again.
        """

    def generate(self, split: str) -> Iterable[Mapping[str, Any]]:
        """Yield the split's examples, each a mapping from feature name to value."""
        raise NotImplementedError(f"{type(self).__name__} must define generate(self, split).")

    def existing(self, split: str) -> Sequence[StrPath] | None:
        """Override this to return TFRecord files that hold the split. They are not copied."""
        return None

    def _described(self) -> dict[str, Any]:
        """The fields of `DataInfo` that only the problem knows."""
        return {"hold_out": HoldOut()} if self._cuts_eval() else {}

    def _cuts_eval(self) -> bool:
        """Whether `eval` is the end of the source, and so moves with the source's length."""
        return False

    def _origins(self, split: str) -> Origins | None:
        """Where its examples are in the user's files."""
        return None

    def _records(self, split: str) -> Iterable[Mapping[str, Any] | Encoded]:
        """The examples, perhaps encoded already."""
        return self.generate(split)


P = TypeVar("P", bound=type[Problem])


def register_problem(name: str, *aliases: str) -> Callable[[P], P]:
    """A class decorator that names a `Problem` for `--problem`. Its data goes under `name`."""

    def register(problem: P) -> P:
        problem.name = name
        for one in (name, *aliases):
            add("problem", one, problem)
        return problem

    return register
