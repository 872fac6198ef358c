"""The end of an exported table model's `predict.py`. What it imports is copied before it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from glassrun._data.dates import Date
from glassrun._data.notation import Notation, Spellings
from glassrun._data.rows import read_column
from glassrun._recipes.tables.hashing import ngram_ids

Columns = dict[str, NDArray[Any]]


class Model:
    """The model in a folder, which by default is the one that holds this file."""

    def __init__(self, folder: str | Path | None = None) -> None:
        self.folder = Path(folder or Path(__file__).parent)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(self.folder / "model.onnx", options)
        self.settings = json.loads(self._session.get_modelmeta().custom_metadata_map["glassrun"])
        self._kind, self._tokenizer = self.settings["data"]["kind"], None
        self._spellings = {k: Spellings(known) for k, known in self.settings["categories"].items()}
        if (path := self.folder / "tokenizer.json").is_file():
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(path))

    def predict(self, rows: Any) -> list[dict[str, Any]]:
        """One result for each of a list of dicts, or for each row of a pandas DataFrame."""
        rows = rows.to_dict("records") if hasattr(rows, "itertuples") else list(rows)
        results = []
        for first in range(0, len(rows), 256):
            inputs = self._inputs(self._read(rows[first : first + 256], first))
            results += [*map(self._result, self._session.run(None, inputs)[0].astype(np.float64))]
        return results

    def _read(self, rows: Sequence[Mapping[str, Any]], first: int) -> Columns:
        data, columns = self.settings["data"], {}
        for name in self.settings["columns"]:
            has_words = data["features"][name]["dtype"] in ("string", "bytes")
            notation = None if has_words else Notation(**data["notations"].get(name, {}))
            columns[name] = read_column(rows, first, name, notation)
        return columns

    def _inputs(self, columns: Columns) -> Columns:
        texts, dates, parts = self._kind.get("texts", []), self._kind.get("dates", {}), []
        for name, values in columns.items():
            if name in self._spellings:
                places = {one: at for at, one in enumerate(self.settings["categories"][name])}
                parts.append(
                    np.array([places.get(self._spellings[name](one), -1) for one in values])
                )
            elif name in dates:
                date = Date(**dates[name])
                parts.append(date.columns(values, columns[date.since] if date.since else None))
            else:
                parts.append(np.array([*map(len, values)]) if name in texts else values)
        first, *others = (one.name for one in self._session.get_inputs())
        inputs: Columns = {first: np.column_stack(parts).astype(np.float32)}
        if "ngrams" in others:
            inputs["ngrams"] = ngram_ids(columns, texts)
        if self._tokenizer:
            joined = [
                "\n".join(row) for row in zip(*(columns[name] for name in texts), strict=True)
            ]
            rows = [one.ids or [0] for one in self._tokenizer.encode_batch(joined)]
            longest = max(map(len, rows))
            inputs["tokens"] = np.array(
                [row + [-1] * (longest - len(row)) for row in rows], np.int64
            )
        return inputs

    def _result(self, outputs: NDArray[np.float64]) -> dict[str, Any]:
        if targets := self.settings.get("targets"):
            return {
                f"value.{name}": one for name, one in zip(targets, outputs.tolist(), strict=True)
            }
        if not (names := self.settings.get("class_names")):
            return {"value": outputs.tolist()}
        thresholds = np.array([self.settings["thresholds"].get(name, 0.5) for name in names])
        leads = outputs - np.log(thresholds / (1 - thresholds))
        if self._kind["kind"] == "MultiLabel":
            chances = np.exp(-np.logaddexp(0, -outputs)).tolist()
            result: dict[str, Any] = {"classes": "|".join(np.array(names, object)[leads > 0])}
        else:
            chances, result = np.exp(outputs - np.logaddexp.reduce(outputs)).tolist(), {}
            is_listed = len(names) <= self.settings["most_listed"]
            for rank, at in enumerate(
                np.argsort(-leads)[: 1 if is_listed else self.settings["top"]]
            ):
                suffix = f"_{rank + 1}" if rank else ""
                result |= {f"class{suffix}": names[at], f"probability{suffix}": chances[at]}
            if not is_listed:
                return result
        return result | {
            f"probability.{name}": one for name, one in zip(names, chances, strict=True)
        }
