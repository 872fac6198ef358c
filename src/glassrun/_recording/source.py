"""Where in the user's code something happens, and what the code around that line says."""

import ast
import functools
import linecache
import operator
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from glassrun._recording.state.frames import variables_of

_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")),
    *site.getsitepackages(),
    str(Path(__file__).parents[1]) + os.sep,
    "<",
)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_SAME_LENGTH = ("enumerate", "tqdm", "track", "list", "iter", "zip", "reversed")


@functools.cache
def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or f"-packages{os.sep}" in file


def users_frames() -> Iterator[FrameType]:
    """From the innermost outwards. A module that `-m` runs is the user's, wherever it lies."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        is_main = frame.f_globals.get("__name__") == "__main__" and "glassrun" not in file
        if not is_installed(file) or (is_main and not file.startswith("<")):
            yield frame
        frame = frame.f_back


@dataclass(frozen=True)
class Site:
    """A line of the user's, with the lines that called it."""

    lines: tuple[tuple[str, int], ...]

    @staticmethod
    def here() -> "Site":
        return Site(tuple((one.f_code.co_filename, one.f_lineno) for one in users_frames()))

    def __str__(self) -> str:
        if not self.lines:
            return "an installed library"
        file, line = Path(self.lines[0][0]), self.lines[0][1]
        return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{line}"

    def text(self, depth: int = 1) -> str:
        lines = (linecache.getline(*one).partition("#")[0] for one in self.lines[:depth])
        return " ".join(lines)

    def nodes(self) -> list[ast.AST]:
        """Everything in the files of these lines."""
        return [node for file in dict(self.lines) for node in _nodes_of(file)]

    def assigned_name(self) -> str | None:
        """The variable or attribute that the line sets."""
        for node in _around(*self.lines[0]) if self.lines else ():
            if isinstance(node, ast.Assign):
                return last_name(node.targets[0])
        return None

    def may_step_later(self, kind: str) -> bool:
        """Whether the code calls `.step()` of what was made here once a count allows it."""
        name = self.assigned_name()

        def steps(node: ast.AST) -> bool:
            match node:
                case ast.Call(ast.Attribute(owner, "step")):
                    return last_name(owner) == name if name else kind in ast.unparse(owner)
            return False

        around = _around(*self.lines[0]) if self.lines else []
        functions = [list(ast.walk(one)) for one in around if isinstance(one, ast.FunctionDef)]
        nodes = next((one for one in functions if any(map(steps, one))), self.nodes())
        return any(
            any(map(_compares_numbers, ast.walk(node.test))) and any(map(steps, ast.walk(node)))
            for node in nodes
            if isinstance(node, ast.If)
        )


def _compares_numbers(node: ast.AST) -> bool:
    match node:
        case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.Compare(_, _, [ast.Constant(str())]):
            return False
    return isinstance(node, ast.Compare | ast.Mod)


def frameworks_trainer(package: str) -> Any:
    """The `Trainer` of that package that is running, if there is one."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_qualname.startswith("Trainer.") and package in frame.f_globals["__name__"]:
            return variables_of(frame).get("self")
        frame = frame.f_back
    return None


def last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def words_in(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+\d*", text)}


def names_of(value: Any) -> list[str]:
    return [name for name, one in variables() if one is value]


def variables() -> Iterator[tuple[str, Any]]:
    """Those that the user's running functions see, with the entries of small dictionaries."""
    for frame in users_frames():
        for name, value in (*variables_of(frame).items(), *frame.f_globals.items()):
            yield name, value
            if type(value) is dict and len(value) < 5:
                yield from ((key, one) for key, one in value.items() if isinstance(key, str))


@dataclass(frozen=True)
class ForLoop:
    """A loop that is running."""

    place: tuple[str, int]
    length: int | None
    counts_epochs: bool
    may_end_early: bool
    turn: Any  # The value of its variable, if that is a number


def running_loops() -> list[ForLoop]:
    """From the innermost outwards."""
    found = []
    for frame in users_frames():
        file = frame.f_code.co_filename
        for node in _around(file, frame.f_lineno):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                break
            if isinstance(node, ast.For):
                scope = {**frame.f_globals, **variables_of(frame)}
                turn = scope.get(last_name(node.target) or "")
                header = f"{ast.unparse(node.target)} {ast.unparse(node.iter)}"
                found.append(
                    ForLoop(
                        (file, node.lineno),
                        _length(node.iter, scope),
                        bool(words_in(header) & {"epoch", "epochs", "ep"}),
                        _may_end_early(node),
                        turn if isinstance(turn, int) else None,
                    )
                )
    return found


def epoch_loop(loops: list[ForLoop]) -> ForLoop | None:
    return next((one for one in reversed(loops) if one.counts_epochs), None)


@functools.cache
def _nodes_of(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):
        return []


@functools.cache
def _around(file: str, line: int) -> list[Any]:
    """The statements that hold a line, from the innermost outwards."""
    nodes: list[Any] = [one for one in _nodes_of(file) if isinstance(one, ast.stmt | ast.Lambda)]
    return [one for one in reversed(nodes) if one.lineno <= line <= one.end_lineno]


@functools.cache
def _may_end_early(loop: ast.For) -> bool:
    exits = ast.Break | ast.Return | ast.Continue | ast.Raise
    return any(isinstance(one, exits) or last_name(one) == "exit" for one in ast.walk(loop))


def _length(node: ast.expr, scope: dict[str, Any]) -> int | None:
    try:
        value = _value(node, scope)
        while type(value).__module__.startswith("tqdm"):
            value = value.iterable
        return len(value) if isinstance(value, range | list | tuple | Tensor | DataLoader) else None
    except (LookupError, AttributeError, TypeError, ValueError, ArithmeticError):
        return None


def _value(node: ast.expr, scope: dict[str, Any]) -> Any:
    """Only what can be worked out without calling a function of the user's."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope[name]
        case ast.Attribute(owner, name):
            return getattr(_value(owner, scope), name)
        case ast.Subscript(owner, key) if isinstance(held := _value(owner, scope), dict | tuple):
            return held[_value(key, scope)]
        case ast.BinOp(left, kind, right):
            numbers = [_value(one, scope) for one in (left, right)]
            if all(isinstance(one, int) for one in numbers):
                return _OPERATORS[type(kind)](*numbers)
        case ast.Call(function, arguments) if last_name(function) in ("range", "trange"):
            return range(*(_value(one, scope) for one in arguments))
        case ast.Call(ast.Name("len"), [sized]):
            return len(_value(sized, scope))
        case ast.Call(function, [first, *_]) if last_name(function) in _SAME_LENGTH:
            return _value(first, scope)
    raise ValueError
