"""Records one script for each line of its input, in a fork, so that libraries load only once."""

import atexit
import importlib
import json
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from glassrun._recording.record import process

__spec__ = ModuleSpec("glassrun.forking", None)  # These frames are no part of the script.

for name in ["torch._dynamo", "glassrun._recording.record.recorder", *sys.argv[1:]]:
    importlib.import_module(name)


def go_on(_, __, environment):
    os.environ.update(environment)
    process.main()


for line in sys.stdin:
    folder, words = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.chdir(folder)
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.modules["__main__"] = ModuleType("__main__")
    os.execve = go_on
    with suppress(SystemExit):
        process.become(Path("run"), words, 1.0)
    atexit._run_exitfuncs()
    os._exit(0)
