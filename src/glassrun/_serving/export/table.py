"""A table's model as a folder that takes raw rows: ONNX, and our reading of cells in one file."""

import ast
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._data.info import DataInfo, is_of_a_table
from glassrun._data.labelled import Classification, MultiLabel, Regression
from glassrun._runs.run import Run
from glassrun._serving.export.folders import staged
from glassrun._serving.export.interface import Served
from glassrun._serving.predict.inputs import Inputs
from glassrun._serving.predict.results import results_of
from glassrun._serving.predict.writing import as_objects
from glassrun._tasks.labelled import MOST_LISTED_CLASSES, TOP_OF_MANY
from glassrun._util.errors import GlassrunError

SETTINGS = {"most_listed": MOST_LISTED_CLASSES, "top": TOP_OF_MANY}
_SOURCES = (
    *("_data/written_dates.py", "_data/notation.py", "_data/rows.py", "_data/dates.py"),
    *("_recipes/tables/hashing.py", "_serving/export/standalone.py"),
)
_HEAD = '''"""A model of a table that glassrun exported. It needs NumPy and ONNX Runtime.

    from predict import Model
    Model().predict([{row}])
"""

GlassrunError = ValueError
'''
_TOLERANCE = 1e-3


def check_suits(model: Any) -> None:
    kinds = (Classification, MultiLabel, Regression)
    if not (
        isinstance(model, Run) and is_of_a_table(model.data) and type(model.data.kind) in kinds
    ):
        raise GlassrunError("Only a run on a table with a label can be exported as table.")


def write_table(run: Run, served: Served, onnx: bytes, path: Path) -> None:
    """The folder appears only if its answers to some made-up rows are those of `predict`."""
    source = "\n\n".join(
        [_HEAD.format(row='{"a column": "its value", ...}'), *map(_code_of, _SOURCES)]
    )
    rows = _made_up(run.data)
    expected = as_objects(
        results_of(served.model, served.task, Inputs.of(served.task).of_rows(rows), 1)
    )
    with staged(path) as staging:
        (staging / "model.onnx").write_bytes(onnx)
        (staging / "predict.py").write_text(source, encoding="utf-8")
        run.recipe()._save_tokenizer(staging / "tokenizer.json")
        names: dict[str, Any] = {"__name__": "predict"}
        try:
            exec(compile(source, "predict.py", "exec"), names)
            found = names["Model"](staging).predict(rows)
        except Exception as error:
            raise GlassrunError(f"The model cannot be exported as table: {error}") from error
        scale = max(run.data.label_std or (1.0,))
        for ours, theirs in zip(expected, found, strict=True):
            if not _agree(ours, theirs, scale):
                raise GlassrunError(f"The export fails its check: it gives {theirs}, not {ours}.")


def _code_of(name: str) -> str:
    """Without its docstring, and without what it imports from the other sources."""
    text = files("glassrun").joinpath(name).read_text(encoding="utf-8")
    docstring, *statements = ast.parse(text).body
    ours = (
        one
        for one in statements
        if isinstance(one, ast.ImportFrom) and "glassrun" in str(one.module)
    )
    dropped = {
        n for one in (docstring, *ours) for n in range(one.lineno, (one.end_lineno or 0) + 1)
    }
    return "".join(
        line for n, line in enumerate(text.splitlines(True), 1) if n not in dropped
    ).lstrip()


def _made_up(data: DataInfo) -> list[dict[str, Any]]:
    kind: Any = data.kind
    random = np.random.default_rng(0)

    def cell(name: str, row: int) -> Any:
        usual = data.medians.get(name, 1.0)
        if row == 0:
            return None
        if name in kind.categories:
            return str(random.choice([*kind.categories[name], "never seen"]))
        if name in kind.texts:
            return "A made-up text, für einen Test. " * row
        if name in kind.dates:
            return datetime.fromtimestamp(max(usual, 0) + 99_999 * row, UTC).isoformat()
        return math.ceil(usual * random.uniform(0.5, 1.5))

    return [{name: cell(name, row) for name in kind.input_names} for row in range(9)]


def _agree(ours: Mapping[str, Any], theirs: Mapping[str, Any], scale: float) -> bool:
    """Classes that are all but tied may come in either order, so the numbers decide."""
    numbers = (name for name, one in ours.items() if isinstance(one, float))
    return ours.keys() == theirs.keys() and all(
        math.isclose(ours[name], theirs[name], rel_tol=1e-5, abs_tol=_TOLERANCE * scale)
        for name in numbers
    )
