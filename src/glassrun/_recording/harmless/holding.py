"""Switches everything on, in this process and in the workers that it starts."""

import functools
import getpass
import os
import subprocess  # noqa: F401  It must bind the original `fork_exec`, as its programs are audited.
import sys
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassrun._recording.harmless import backstop, programs, trackers
from glassrun._recording.harmless.files import redirect_files
from glassrun._recording.harmless.native import redirect_natives
from glassrun._recording.harmless.overlay import Overlay
from glassrun._recording.harmless.redirecting import Redirects, wants_real_files
from glassrun._recording.harmless.remote import refuse_remote_changes
from glassrun._util.errors import GlassrunError
from glassrun._util.patching import Patches


def hold_back(
    scratch: Path,
    *,
    hidden: Collection[str] = (),
    writable: Collection[Path] = (),
    allow_programs: bool = False,
) -> None:
    """Until this process ends, its writes only seem to happen. They go to the empty `scratch`.

    The `hidden` paths look absent. Below the `writable` ones, anyone's writes really happen;
    `real_files` works anywhere. The path of `scratch` must be short, as sockets are made in it.
    """
    if sys.platform == "win32":
        raise GlassrunError("glassrun cannot hold back a script's writes on Windows. Use WSL.")
    root = scratch.resolve()
    (root / "tmp").mkdir()
    caches, environment = _caches(root)
    environment |= trackers.off_switches(root) | {
        "TMPDIR": str(root / "tmp"),
        "PYTHONDONTWRITEBYTECODE": "1",
        # Even `git status` would otherwise rewrite the index.
        "GIT_OPTIONAL_LOCKS": "0",
        # Its downloads are written by native code.
        "HF_HUB_DISABLE_XET": "1",
    }
    written = [path.resolve() for path in writable]
    free = [str(path) for path in (*caches, *written)]
    Overlay(str(root), free).create(hidden)
    redirects = join(str(root), free, environment, allow_programs)
    # Landlock would bind the allowed programs too.
    if not allow_programs and backstop.landlock_version():
        redirects.keep_a_free_thread()
        parents = [str(path.parent) for path in written if not path.exists()]
        streams = ["/proc/self/fd/1", "/proc/self/fd/2"]
        backstop.restrict_writes([str(root), *free, *parents, "/dev", "/proc", *streams])


def join(
    scratch: str, free: list[str], environment: dict[str, str], allow_programs: bool
) -> Redirects:
    """Hold this process back, in an overlay that exists already."""
    overlay, patches = Overlay(scratch, free), Patches()
    redirects = Redirects(patches)
    sys.dont_write_bytecode, tempfile.tempdir = True, None
    _pin(environment, patches)
    redirect_files(overlay, redirects)
    redirect_natives(overlay, redirects, patches)
    trackers.switch_off(Path(scratch), patches)
    if not allow_programs:
        refuse_remote_changes(patches)
    start = f"import {__name__} as h; h.join{(scratch, free, environment, allow_programs)!r}; del h"
    patches.wrap(sys.modules["_posixsubprocess"], "fork_exec", functools.partial(_worker, start))

    guards: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
        **dict.fromkeys(backstop.WRITE_EVENTS, functools.partial(backstop.refuse_write, overlay)),
        **dict.fromkeys(() if allow_programs else programs.PROGRAM_EVENTS, programs.refuse_program),
        **dict.fromkeys(trackers.NETWORK_EVENTS, trackers.refuse_connection),
    }

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in guards and not wants_real_files.get():
            guards[event](event, arguments)

    sys.addaudithook(audit)
    return redirects


def _worker(start: str, original: Any, command: list[Any], *rest: Any) -> Any:
    """`multiprocessing` and its kin start a new interpreter this way. It joins us first."""
    words = [os.fsdecode(word) for word in command]
    for index, word in enumerate(words[:-1], 1):
        if word in ("-c", "-m"):
            run = f"import runpy; runpy.run_module({words[index]!r}, None, '__main__', True)"
            words[index - 1 : index + 1] = [
                "-c",
                f"{start}\n{words[index] if word == '-c' else run}",
            ]
            break
    return original([os.fsencode(word) for word in words], *rest)


def _pin(environment: dict[str, str], patches: Patches) -> None:
    """Scripts set some of these themselves, which would undo their purpose."""
    os.environ.update(environment)

    def assign(original: Any, variables: Any, name: str, value: str) -> None:
        original(variables, name, environment.get(name, value))

    patches.wrap(type(os.environ), "__setitem__", assign)


def _caches(scratch: Path) -> tuple[list[Path], dict[str, str]]:
    """The caches that stay in use, and the variables that name the compilers' caches.

    One that is missing, or lies in the project, is not written. Downloads then go to the overlay,
    and compilers, which cannot see that, get a folder in `scratch`.
    """
    home, project = Path.home(), Path.cwd()
    base = Path(os.environ.get("XDG_CACHE_HOME", home / ".cache"))
    user = f"uid_{os.getuid()}"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    compilers = {
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": home / ".triton" / "cache",
        "TORCH_EXTENSIONS_DIR": base / "torch_extensions",
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
    }
    downloads = {
        "HF_HUB_CACHE": Path(os.environ.get("HF_HOME", base / "huggingface"), "hub"),
        "TORCH_HOME": base / "torch",
    }
    caches, environment = [], {}
    for variable, default in (compilers | downloads).items():
        cache = Path(os.environ.get(variable, default)).expanduser().resolve()
        in_project = cache.is_relative_to(project) and not home.is_relative_to(project)
        if cache.is_dir() and not in_project and not project.is_relative_to(cache):
            caches.append(cache)
        else:
            cache = scratch / variable.lower()
        if variable in compilers:
            environment[variable] = str(cache)
    return caches, environment
