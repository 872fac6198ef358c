"""The probability from which a class is chosen, found on held-out rows and stored with the run."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from glassrun._data.info import MANIFEST, DataInfo
from glassrun._data.labelled import Classification, MultiLabel
from glassrun._runs.run import Run, run_store
from glassrun._util.errors import GlassrunError, option, unknown_name, warn
from glassrun._util.files import read_json, write_json

_FORM = re.compile(
    r"(?:(.+):)?\s*(?:(f1)|(?:(recall|precision)\s*=\s*)?(1|[01]?\.\d+))", re.IGNORECASE
)
_NEGATIVES = ("0", "no", "n", "false", "neg", "negative")
_NEAREST_TO_CERTAIN, _FEWEST_TO_TRUST = 1e-6, 50


@dataclass(frozen=True)
class Goal:
    measure: str
    """f1, recall, precision, or "" for a threshold that is given."""
    value: float
    name: str | None = None

    @classmethod
    def parse(cls, given: str | float) -> Self:
        if match := _FORM.fullmatch(str(given).strip()):
            measure, value = (match[2] or match[3] or "").lower(), float(match[4] or 1)
            if 0 < value < 1 or (measure and value == 1):
                return cls(measure, value, match[1])
        raise GlassrunError(
            f"{option('threshold')} is a number between 0 and 1, f1, or a goal such as recall=0.8 "
            f"or precision=0.9. Found {given!r}."
        )

    def classes_in(self, data: DataInfo) -> tuple[str, ...]:
        """Each of several labels. Of two classes, the one that says yes, or else the rarer."""
        kind = data.kind
        is_binary = isinstance(kind, Classification) and len(kind.class_names) == 2
        if not isinstance(kind, Classification | MultiLabel) or not (
            is_binary or isinstance(kind, MultiLabel)
        ):
            raise GlassrunError(
                f"{option('threshold')} needs a label of two classes, or several labels."
            )
        names = kind.class_names
        if self.name is not None:
            if self.name not in names:
                raise unknown_name(f"class in {option('threshold')}:", self.name, names)
            return (self.name,)
        if not is_binary:
            return names
        at = 0 if data.class_counts[0] < data.class_counts[1] else 1
        return (names[1 - at if names[at].lower() in _NEGATIVES else at],)

    def thresholds(self, data: DataInfo, outputs: Tensor, labels: Tensor) -> dict[str, float]:
        kind: Any = data.kind
        several, found = isinstance(kind, MultiLabel), {}
        chances = (outputs.sigmoid() if several else outputs.softmax(1)).double().numpy()
        for name in self.classes_in(data):
            at = kind.class_names.index(name)
            truths = (labels[:, at] > 0.5 if several else labels == at).numpy()
            found[name] = self._cut(name, chances[:, at], truths) if self.measure else self.value
        return found

    def _cut(self, name: str, chances: NDArray[Any], truths: NDArray[np.bool_]) -> float:
        if not truths.any():
            warn(f"No held-out row is of the class {name!r}, so its threshold stays at 0.5.")
            return 0.5
        levels, of_row = np.unique(-chances, return_inverse=True)
        right, chosen = np.bincount(of_row, truths).cumsum(), np.bincount(of_row).cumsum()
        if self.measure == "f1":
            last = (right / (chosen + right[-1])).argmax()
        elif self.measure == "recall":
            last = (right / right[-1] >= self.value).argmax()
        elif (reached := right / chosen >= self.value).any():
            last = (right * reached).argmax()
            if chosen[last] < _FEWEST_TO_TRUST:
                warn(
                    f"Only {chosen[last]} held-out rows reach that precision for {name!r}, so new "
                    "rows may fall well short of it."
                )
        else:
            last = (right / (chosen + 1)).argmax()
            warn(
                f"No threshold gives {name!r} a precision of {self.value:g} on held-out rows. The "
                f"nearest is used, with {right[last] / chosen[last]:.3g}."
            )
        between = -(levels[last] + np.append(levels, 0)[last + 1]) / 2
        return float(np.clip(between, _NEAREST_TO_CERTAIN, 1 - _NEAREST_TO_CERTAIN))


def store_thresholds(run: Run, thresholds: dict[str, float]) -> None:
    store = run_store(run)
    write_json(
        store.assets / MANIFEST, read_json(store.assets / MANIFEST) | {"thresholds": thresholds}
    )
    store.publish()
