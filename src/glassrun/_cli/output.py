"""Writes a command's lines to `--output`, or to standard output."""

import gzip
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from glassrun._runs.store import Store
from glassrun._util.errors import GlassrunError
from glassrun._util.files import atomic_file, make_folder


def check_output(output: Path | None, source: Path | None, run_dir: Path) -> None:
    if output:
        Store(run_dir).refuse_as_output(output)
    if source and output and source.is_file() and output.exists() and output.samefile(source):
        raise GlassrunError(f"--output would replace the input, {source}. Choose another file.")


def write_lines(lines: Iterable[str], path: Path | None) -> None:
    """Write UTF-8. A file is replaced only once all is written; a stream gets each line at once."""
    file: Any
    with ExitStack() as stack:
        if path is None or str(path) == "-":
            file = sys.stdout.buffer
        elif path.is_symlink() or (path.exists() and not path.is_file()):
            file = stack.enter_context(path.open("wb"))  # Such as /dev/stdout, or a named pipe.
        else:
            make_folder(path.parent)
            file = stack.enter_context(atomic_file(path))
        if packed := path is not None and path.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file))
        for line in lines:
            file.write(line.encode() + b"\n")
            if not packed:
                file.flush()
