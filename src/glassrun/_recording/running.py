"""Runs a script as `python` would, but with chance under a seed. It imports no library itself."""

import itertools
import os
import random
import runpy
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches

HASH_SEED = "PYTHONHASHSEED"


def check_command(words: Sequence[str]) -> None:
    if not words or list(words) == ["-m"]:
        raise GlassrunError("Give a script, or -m and a module, and then its arguments.")
    if words[0].startswith("-") and words[0] != "-m":
        raise GlassrunError(f"There is no option {words[0]}. A script's own go after its name.")
    if words[0] != "-m" and not Path(words[0]).is_file():
        hint = " Leave out the interpreter." if Path(words[0]).name.startswith("python") else ""
        hint += " A run directory goes after --run-dir." * Path(words[0]).is_dir()
        raise GlassrunError(f"There is no script {words[0]}.{hint}")


def interpreter_for(module: str) -> list[str]:
    """A command that calls the module's `main`, and leaves `__main__` and the path untouched."""
    flags = itertools.takewhile(
        lambda word: word[:1] == "-" and word[1:2] not in "mc", sys.orig_argv[1:]
    )
    simple = [flag for flag in flags if flag not in ("-X", "-W")]
    return [sys.executable, *simple, "-P", "-c", f"__import__({module!r}, fromlist=['']).main()"]


def run_as_main(words: Sequence[str]) -> None:
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
        return
    sys.argv = list(words)
    path = str(Path.cwd() / words[0])
    sys.path.insert(0, str(Path(path).resolve().parent))
    loader, names = SourceFileLoader("__main__", path), vars(sys.modules["__main__"])
    names.update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), names)


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries: list[TracebackType] = []
    while traceback:
        entry, frame, traceback = traceback, traceback.tb_frame, traceback.tb_next
        is_own = frame.f_globals.get("__name__", "").startswith(("glassrun._rec", "glassrun._cli"))
        is_patch = frame.f_globals.get("__name__") == Patches.__module__
        if not (is_own or is_patch or (frame.f_code.co_filename == "<string>" and not entries)):
            entries.append(entry)
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def seed_chance(patches: Patches, entropy: int) -> None:
    """What the script leaves unseeded draws on `entropy`, which a replay can give it again."""
    counts: dict[str, int] = defaultdict(int)
    lineage = [entropy, 0]

    def draw(asker: str, bits: int) -> int:
        # Each library has its own count, so that one more temporary file changes no other draw.
        counts[asker] += 1
        return random.Random(f"{lineage} {asker} {counts[asker]}").getrandbits(bits)

    def seed(original: Any, generator: Any, a: Any = None, version: int = 2) -> None:
        if a is None:
            frame: Any = sys._getframe(2)
            while frame.f_back and frame.f_globals is vars(random):
                frame = frame.f_back
            a = draw(frame.f_globals.get("__name__", ""), 128)
        original(generator, a, version)

    def seed_numpy(numpy_random: ModuleType) -> None:
        numpy_random.seed(draw("numpy's global", 32))
        patches.replace(numpy_random.bit_generator, "randbits", lambda bits: draw("numpy", bits))

    def count_fork() -> None:
        lineage[-1] += 1

    random.seed(draw("random's global", 128))
    patches.wrap(random.Random, "seed", seed)
    patches.after_import("numpy.random", seed_numpy)
    patches.after_import("torch", lambda torch: torch.manual_seed(draw("torch", 63)))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=count_fork, after_in_child=lambda: lineage.append(0))
