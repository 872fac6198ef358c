"""Runs the real TensorBoard beside a command."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath

# The server lives until its input closes, so it ends with us even if we are killed.
_SERVER = """
import sys
from tensorboard import program
board = program.TensorBoard()
board.configure(sys.argv)
print(board.launch(), flush=True)
sys.stdin.read()
"""


@contextmanager
def serve(logdir: StrPath, port: int | None = None, *, flags: Sequence[str] = ()) -> Iterator[str]:
    """Serve `logdir` on localhost and yield the URL. `flags` are TensorBoard's own.

    The default port is the first free one from 6006, and 0 is any free one.
    """
    arguments = [f"--logdir={Path(logdir).absolute()}", "--host=localhost", *flags]
    arguments += [] if port is None else [f"--port={port}"]
    command = [sys.executable, "-P", "-c", _SERVER, *arguments]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as server,
    ):
        try:
            url = next((line for line in server.stdout or () if line.startswith("http")), None)
            if url is None:
                server.wait()
                errors.seek(0)
                reason = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise GlassrunError(
                    f"TensorBoard did not start: {reason.partition(': ')[2] or reason}"
                )
            yield url.strip()
        finally:
            server.terminate()
