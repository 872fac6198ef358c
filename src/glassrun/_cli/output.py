"""Writes a command's lines to `--output`, or to standard output."""

import gzip
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from glassrun._runs import outputs
from glassrun._runs.store import Store
from glassrun._util.files import StrPath, output_file


def check_output(output: Path | None, run_dir: StrPath, *inputs: StrPath | None) -> None:
    if output and str(output) != "-":
        outputs.check_output(output, Store(run_dir), *inputs)


def files_among(*lists: Iterable[str] | None) -> list[str]:
    """Of a script's words, or of what is imported."""
    return [word for words in lists for word in words or () if os.path.isfile(word)]  # noqa: PTH113


def write_lines(lines: Iterable[str], path: Path | None) -> None:
    """Write UTF-8. A file is replaced only once all is written; a stream gets each line at once."""
    file: Any
    with ExitStack() as stack:
        if path is None or str(path) == "-":
            file = sys.stdout.buffer
        else:
            file = stack.enter_context(output_file(path))
        if packed := path is not None and path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file))
        for line in lines:
            file.write(line.encode() + b"\n")
            if not packed:
                file.flush()
