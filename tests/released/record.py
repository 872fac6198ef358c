"""Record what this version promises, for every later one to be tested against.

make release
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from released import stored, stored_0_2, stored_0_3, surface

import glassrun


def record(folder):
    if folder.exists():
        sys.exit(f"{folder} exists, and a release's record never changes. Raise the version.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        # A run notes its host and its command, which say nothing of the release.
        with mock.patch("socket.gethostname", return_value="host"), mock.patch("sys.argv", ["-"]):
            stored.write()
            stored_0_2.write()
            stored_0_3.write()
        for unneeded in ("raw", *Path().rglob(".glassrun")):
            shutil.rmtree(unneeded)
        surface.write_stubs(folder / "api")
        surface.write_command_line(folder / "command_line.json")
        shutil.make_archive(str(folder / "stored"), "zip")
        text = json.dumps(stored.results() | stored_0_2.results() | stored_0_3.results(), indent=2)
        (folder / "results.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    torch.set_num_threads(1)  # As in the tests. A fork hangs once OpenMP has started its threads.
    record(Path(__file__).resolve().parent / glassrun.__version__)
