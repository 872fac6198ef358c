"""The lines of a script from a point of its loop to the end of that turn, to run alone."""

import ast
import copy
import functools
import linecache
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from glassrun._recording.state.frames import is_function

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Turn(NamedTuple):
    """One level on the way to a statement."""

    owner: Any
    block: list[ast.stmt]
    place: int

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.place]


class Passage:
    """It begins with the statement at `line`, and passes through the line `through`.

    A loop that lies between the two is `lifted`: the passage then begins with that loop.
    """

    def __init__(self, frame: FrameType, line: int, through: int) -> None:
        self._code, self._globals, self._is_function = (
            frame.f_code,
            frame.f_globals,
            is_function(frame),
        )
        way = _way_to(self._scope(), line)
        if not way:
            raise LookupError(f"the source of {self._code.co_filename} cannot be read")
        inner = (
            n
            for n, one in enumerate(way)
            if isinstance(one.statement, _LOOPS) and not _spans(one.statement, through)
        )
        end = next(inner, len(way) - 1)
        self.lifted, way = end < len(way) - 1, way[: end + 1]
        top = max((n for n, one in enumerate(way) if isinstance(one.owner, _LOOPS)), default=0)
        self.statements: list[ast.stmt] = []
        for level, (owner, block, place) in enumerate(reversed(way[top:])):
            self.statements += block[place + bool(level) :]
            if isinstance(owner, ast.With):
                self.statements = [ast.copy_location(ast.With(owner.items, self.statements), owner)]
        self.earlier = [statement for one in way[top:] for statement in one.block[: one.place]]
        self._compiled: dict[tuple[str, ...], CodeType] = {}

    def names(self, context: type[ast.expr_context]) -> set[str]:
        nodes = (node for statement in self.statements for node in ast.walk(statement))
        return {
            one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, context)
        }

    def evaluate(self, node: ast.expr, variables: Mapping[str, Any]) -> Any:
        code = compile(
            ast.fix_missing_locations(ast.Expression(node)), self._code.co_filename, "eval"
        )
        return eval(code, {**self._globals, **variables})

    def hoist(self, texts: Mapping[str, str]) -> None:
        """The subscripts that read as these texts become variables of those names."""

        class Hoist(ast.NodeTransformer):
            def visit_Subscript(self, node: ast.Subscript) -> Any:
                if isinstance(node.ctx, ast.Load) and (name := texts.get(ast.unparse(node))):
                    return ast.copy_location(ast.Name(name, ast.Load()), node)
                return self.generic_visit(node)

        self.statements = [Hoist().visit(copy.deepcopy(one)) for one in self.statements]

    def run(self, variables: Mapping[str, Any]) -> None:
        """With the script's own globals, which its functions read, and which are then put back."""
        names, before = self._globals, dict(self._globals)
        try:
            if self._is_function:
                given = {name: value for name, value in variables.items() if name.isidentifier()}
                exec(self._compile(tuple(given)), names, made := dict[str, Any]())
                made[self._code.co_name](*given.values())
            else:
                names.update(variables)
                exec(self._compile(()), names)
        finally:
            for name in names.keys() - before.keys():
                del names[name]
            names.update(before)

    def _compile(self, arguments: tuple[str, ...]) -> CodeType:
        if arguments not in self._compiled:
            # A loop of one turn gives `break` and `continue` their meaning.
            once: Any = ast.parse("for __turn in (0,): pass").body[0]
            once.body, module = self.statements, ast.Module([once], [])
            if self._is_function:
                header = f"def {self._code.co_name}({', '.join(arguments)}): pass"
                function: Any = ast.parse(header).body[0]
                declared = [one for one in self._scope().body if isinstance(one, ast.Global)]
                function.body, module.body = [*declared, once], [function]
            self._compiled[arguments] = compile(
                ast.fix_missing_locations(module), self._code.co_filename, "exec"
            )
        return self._compiled[arguments]

    def _scope(self) -> Any:
        return _scope_of(self._code)


def statement_lines(frame: FrameType, line: int) -> range:
    """Those of the innermost statement at that line."""
    way = _way_to(_scope_of(frame.f_code), line)
    return (
        range(way[-1].statement.lineno, (way[-1].statement.end_lineno or 0) + 1)
        if way
        else range(0)
    )


def top_of_loop(frame: FrameType, line: int) -> int | None:
    """The first line in the body of the innermost loop around that one."""
    loops = [one for one in _way_to(_scope_of(frame.f_code), line) if isinstance(one.owner, _LOOPS)]
    return loops[-1].block[0].lineno if loops else None


def is_loop_on_one_line(frame: FrameType, line: int) -> bool:
    way = _way_to(_scope_of(frame.f_code), line)
    return bool(way) and isinstance(way[-1].owner, ast.For) and way[-1].owner.lineno == line


def subscripts_in(statements: list[ast.stmt]) -> Iterator[ast.Subscript]:
    """Those that only read, and call nothing."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        is_read = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
        if is_read and not any(isinstance(one, ast.Call | ast.NamedExpr) for one in ast.walk(node)):
            yield node  # type: ignore[misc]


@functools.cache
def _tree(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)), file)


@functools.cache
def _scope_of(code: CodeType) -> Any:
    if code.co_name == "<module>":
        return _tree(code.co_filename)
    for node in ast.walk(_tree(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno:
                return node
    return ast.Module([], [])


def _spans(statement: ast.stmt | ast.expr, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def _way_to(owner: Any, line: int) -> list[_Turn]:
    branches = [*getattr(owner, "handlers", ()), *getattr(owner, "cases", ())]
    blocks = [getattr(owner, name, []) for name in ("body", "orelse", "finalbody")]
    for block in (*blocks, *(one.body for one in branches)):
        for place, statement in enumerate(block):
            if _spans(statement, line):
                # The line `if flip: x = -x` begins with its test, whether or not that holds.
                is_test = isinstance(statement, ast.If) and _spans(statement.test, line)
                is_whole = is_test or isinstance(statement, _SCOPES)
                further = [] if is_whole else _way_to(statement, line)
                return [_Turn(owner, block, place), *further]
    return []
