"""The base class of a data set's definition."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from glassrun._datasets.kinds import Kind
from glassrun._util.files import StrPath
from glassrun._util.names import add
from glassrun.records import Feature


class Problem:
    """Says what the examples hold, and yields them.

        class Points(Problem):
            features = {"x": Feature("float32", (4,))}

            def generate(self, split):
                for row in np.load(f"{split}.npy"):
                    yield {"x": row}

    `name` defaults to the class's name in snake case. `kind` brings a default loss and metrics.
    The arguments of a registered problem's constructor are its flags in `glassrun datagen`.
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
        """Runs once, before `features`, `kind` and `splits` are read: download, scan, count.

        Files written into `assets`, such as vocabularies, stay with the data and with each run.
        """

    def prepare_with(self, problems: Sequence["Problem"]) -> None:
        """Runs before any `prepare`, when datagen is given several problems that define it.

        Here they can agree on what they share, such as a vocabulary. They are remade together.
        """

    def generate(self, split: str) -> Iterable[Mapping[str, Any]]:
        """Yield the split's examples, each a mapping from feature name to value."""
        raise NotImplementedError(f"{type(self).__name__} must define generate(self, split).")

    def existing(self, split: str) -> Sequence[StrPath] | None:
        """TFRecord files that already hold the split. They are used in place."""
        return None

    def _records(self, split: str) -> Iterable[Mapping[str, Any] | bytes]:
        """The examples, some of them perhaps already encoded."""
        return self.generate(split)


P = TypeVar("P", bound=type[Problem])


def register_problem(name: str, *aliases: str) -> Callable[[P], P]:
    """Name a Problem class for `--problem`. Its data is stored under `name`."""

    def register(problem: P) -> P:
        problem.name = name
        for one in (name, *aliases):
            add("problem", one, problem)
        return problem

    return register
