"""Reads prompts or chats, and gives a model's answers to them as the column `text`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from glassrun._data.chats.layouts import chat_of, named
from glassrun._data.kinds import Batch
from glassrun._data.lines import read_lines
from glassrun._data.tables.cells import Cells, Dialect
from glassrun._serving.writers import Prompt, Writer
from glassrun._tasks.decoding.options import DecodeOptions
from glassrun._util.errors import GlassrunError, lacking


def rows_of(source: Any, dialect: Dialect) -> Iterator[tuple[str, Any]]:
    """Each row after its place, such as "chats.jsonl, line 7"."""
    if isinstance(source, str | os.PathLike):
        if not (path := Path(source)).is_file():
            raise GlassrunError(
                f"{str(source)!r:.200} is no file. Give a table, JSON or a .txt file of prompts, "
                "or in Python a list of them."
            )
        if ".txt" in map(str.lower, path.suffixes):
            lines = enumerate(read_lines(path, encoding=dialect.encoding), 1)
            return ((f"{path}, line {number}", line) for number, line in lines if line.strip())
        cells = Cells(path, dialect)
        return ((f"{path}, {cells.counted_in} {number}", row) for number, row in cells.objects())
    if hasattr(source, "itertuples"):
        source = source.astype(object).where(source.notna(), None).to_dict("records")
    rows = [source] if isinstance(source, Mapping) else source
    return ((f"inputs[{number}]", row) for number, row in enumerate(rows))


def answers_to(
    rows: Iterator[tuple[str, Any]],
    writer: Writer,
    column: str | None,
    columns: Sequence[str],
    keep: Sequence[str],
    options: DecodeOptions,
) -> Iterator[Batch]:
    """Every row is read first, since writing is slow and a bad row would waste it.

    `column` is the one that the user named, and `columns` are those of the training data.
    """
    prompts, kept = [], []
    for place, row in rows:
        with named(place):
            asked = {"prompt": _cell(row, column)} if column else row
            prompts.append(_prompt_of(asked, writer, columns))
            kept.append([_cell(row, name) for name in keep])
    if not prompts:
        raise GlassrunError("The input holds no examples.")
    names = [f"input.{name}" if name in ("row", "text") else name for name in keep]
    for number, written in enumerate(writer.write(prompts, options)):
        cells = {**dict(zip(names, kept[number], strict=True)), "text": written.text}
        arrays = {name: np.fromiter([cell], object) for name, cell in cells.items()}
        yield {"row": np.array([number]), **arrays}


def _cell(row: Any, name: str) -> Any:
    cells = {str(k).strip(): v for k, v in row.items()} if isinstance(row, Mapping) else {}
    if name not in cells:
        raise lacking("the row", "column", name, cells)
    return cells[name]


def _prompt_of(row: Any, writer: Writer, columns: Sequence[str]) -> Prompt:
    """An answer that the row already has is not shown to the model."""
    if isinstance(row, Mapping) and [*row] == ["text"]:
        row = row["text"]
    if isinstance(row, str):
        return writer.of_question(row)
    chat = chat_of(row, columns).prompt()
    if not chat.messages:
        raise GlassrunError("it has an answer, and no prompt.")
    return writer.of_messages(*chat)
