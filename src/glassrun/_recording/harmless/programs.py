"""Tells the child programs that only look from those that may change something."""

import os
import shlex
import shutil
from collections.abc import Sequence
from typing import Any

from glassrun._recording.harmless.backstop import Refused, nearest_caller

PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")

# What these start writes only to a cache or to the temporary folder.
_TRUSTED_CALLERS = (
    *("torch._inductor.", "torch._dynamo.repro.", "torch.utils.cpp_extension.", "triton."),
    *("torch.utils.collect_env.", "ctypes.util.", "platform.", "uuid.", "cpuinfo."),
    *("matplotlib.font_manager.", "joblib.externals.loky.", "numpy.testing."),
    "typeshed_client.",  # LightningCLI learns a model's arguments through it.
)
_LOOKING = {
    *("cat", "clear", "cut", "df", "du", "echo", "fc-list", "free", "getconf", "grep", "head"),
    *("id", "ls", "lsb_release", "lscpu", "lspci", "nproc", "nvidia-smi", "ps", "pwd", "rocm-smi"),
    *("rocminfo", "sw_vers", "tail", "tput", "tr", "true", "uname", "wc", "which", "whoami"),
}
_LOOKING_WITH = {
    "git": {
        *("cat-file", "check-ignore", "describe", "diff", "diff-index", "log", "ls-files"),
        *("merge-base", "rev-list", "rev-parse", "show", "show-ref", "status", "version"),
    },
    "ldconfig": {"-p"},
    "sysctl": {"-n"},
    "pip": {"freeze", "list", "show"},
}
_GIT_QUERIES = {"--get", "--list", "--show-current", "get-url", "-v"}

refusals: list[str] = []  # A library may swallow one, and the script then does something else.


def refuse_program(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.system":
        words = ["sh", "-c", os.fsdecode(arguments[0])]
    else:
        given = arguments[1]
        words = (
            [os.fsdecode(given)] if isinstance(given, str | bytes) else [*map(os.fsdecode, given)]
        )
        # The script should learn in the usual way that a program is not installed.
        if "/" not in os.fsdecode(arguments[0]) and _is_missing(arguments[0], arguments[-1]):
            return
    if f"{nearest_caller(('subprocess', 'os'))}.".startswith(_TRUSTED_CALLERS):
        return
    for command in _commands(words):
        if not _only_looks(command):
            refusals.append(
                f"The script starts the program `{shlex.join(command)[:200]}`, and glassrun cannot "
                "hold back what another program changes. To let it run, pass --allow-programs."
            )
            raise Refused(refusals[-1])


def _is_missing(program: Any, environment: Any) -> bool:
    return not shutil.which(
        os.fsdecode(program), path=os.pathsep.join(os.get_exec_path(environment))
    )


def _commands(words: list[str]) -> list[list[str]]:
    """Those of a shell's line, if it only joins plain commands; or else the line as one."""
    if len(words) != 3 or words[1] != "-c" or _name(words[0]) not in ("sh", "bash"):
        return [words]
    line = words[2]
    for silencer in ("2>&1", "2>/dev/null", "2> /dev/null", ">/dev/null", "> /dev/null"):
        line = line.replace(silencer, " ")
    if any(character in line for character in ">`(\n"):
        return [words]
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word.strip("|&;") or not word:
                commands[-1].append(word)
            else:
                commands.append([])
    except ValueError:
        return [words]
    return [command for command in commands if command]


def _only_looks(command: Sequence[str]) -> bool:
    name, rest = _name(command[0]), list(command[1:])
    if name in _LOOKING or rest == ["--version"] or (name in ("hostname", "date") and not rest):
        return True
    if name.startswith("python") and rest[:2] == ["-m", "pip"]:
        name, rest = "pip", rest[2:]
    if name == "git":
        while rest and rest[0].startswith("-"):
            del rest[: 2 if rest[0] in ("-C", "-c") else 1]
        if any(word.startswith("--output") for word in rest):
            return False
        if rest and rest[0] in ("branch", "config", "remote", "tag"):
            return len(rest) == 1 or rest[1] in _GIT_QUERIES
    return bool(rest) and rest[0] in _LOOKING_WITH.get(name, ())


def _name(program: str) -> str:
    return program.rpartition("/")[2]
