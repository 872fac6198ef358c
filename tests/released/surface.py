"""The public surface as files: stubs of the Python API, and the command line's names."""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil

import griffe
import typer

import glassrun
from glassrun._cli import commands
from glassrun._cli.app import app
from glassrun._util import names as registry

MODULES = ("glassrun", "glassrun.debug", "glassrun.records", "glassrun.summary")
# Nobody imports these, but public functions return them, so their members are public too.
RETURNED = (
    "glassrun._probes.capturing.Capture",
    "glassrun._tasks.decoding.search.Hypothesis",
    "glassrun._tasks.decoding.text.Decoded",
    "glassrun._tasks.decoding.text.Scored",
    "glassrun._experiments.tune.search.BestTrial",
    "glassrun._checks.report.Finding",
    "glassrun._checks.report.Report",
    "glassrun.debug._diff.Difference",
    "glassrun.debug._explain.verdict.Explanation",
    "glassrun.debug._rewind.Moment",
    "glassrun.debug._suspects.Suspects",
    "glassrun.summary._compare.ComparedRun",
    "glassrun.summary._compare.Result",
)
_PROTOCOLS = ("call", "enter", "exit", "getitem", "init", "iter", "len")


def write_stubs(folder):
    """Flat stubs with no private module in them, so that code can move without a false alarm."""
    folder.mkdir(parents=True)
    for name in MODULES:
        module = importlib.import_module(name)
        exports = {export: getattr(module, export) for export in sorted(module.__all__)}
        _write(folder / f"{name.partition('.')[2] or '__init__'}.pyi", exports)
    returned = {path.rpartition(".")[2]: pkgutil.resolve_name(path) for path in RETURNED}
    _write(folder / "returned.pyi", returned, constructors=False)


def breakages(released, current):
    """What griffe finds broken between two folders of stubs."""
    old, new = (
        griffe.load(one.name, search_paths=[one.parent], allow_inspection=False)
        for one in (released, current)
    )
    found = griffe.find_breaking_changes(old, new)
    return sorted(
        f"{one.obj.path}: {one.kind.value} {getattr(one.old_value, 'name', '')}" for one in found
    )


def _write(path, objects, constructors=True):
    lines = []
    for name, value in objects.items():
        if inspect.isclass(value):
            lines += _class_lines(name, value, constructors)
        elif callable(value):
            lines.append(_function_line(name, value))
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _class_lines(name, cls, constructors):
    own = [base for base in cls.__mro__ if base.__module__.startswith("glassrun.")]
    public = [base for base in cls.__mro__[1:] if base not in own or _exported(base)]
    bases = ", ".join(base.__name__ for base in public if base.__name__ != "object")
    members = {member for base in own for member in _declared(base)}
    # The trainer makes each Step and Update.
    built_by_users = constructors and cls not in (glassrun.Step, glassrun.Update)
    protocols = {f"__{one}__" for one in _PROTOCOLS if one != "init" or built_by_users}
    lines = []
    for member in sorted(one for one in members if one[0] != "_" or one in protocols):
        value = getattr(cls, member, None)
        is_field = member in getattr(cls, "__dataclass_fields__", ())
        if inspect.isroutine(value) and callable(value) and not is_field:
            lines.append(f"    {_function_line(member, value)}")
        elif member[0] != "_":
            lines.append(f"    {member}: object")
    return [f"class {name}{f'({bases})' if bases else ''}:", *(lines or ["    ..."])]


def _exported(cls):
    return getattr(glassrun, cls.__name__, None) is cls


def _declared(cls):
    """Only the source shows the attributes that `__init__` sets."""
    assigned = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    }
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def _function_line(name, function):
    def bare(parameter):
        default = parameter.default
        plain = default is parameter.empty or not (callable(default) or "<" in repr(default))
        return parameter.replace(annotation=parameter.empty, default=default if plain else ...)

    signature = inspect.Signature(map(bare, inspect.signature(function).parameters.values()))
    return f"def {name}{signature}: ...".replace("=Ellipsis", "=...")


def command_line():
    """Every command's flags, every problem's options, every model's hparams, and the sets."""
    names = {
        name: sorted(flag for one in command.params for flag in _spellings(one))
        for name, command in all_commands()
    }
    registry.entries("model")
    for name, problem in registry.shipped["problem"].items():
        names[f"problem {name}"] = sorted(inspect.signature(problem).parameters)
    for name, registered in registry.shipped["model"].items():
        recipe = registered.recipe_class
        names[f"model {name}"] = sorted(f.name for f in dataclasses.fields(recipe.hparams_class))
    names["hparams sets"] = sorted(registry.shipped["hparams set"])
    return names


def all_commands():
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    found = [("glassrun", typer.main.get_command(app))]
    for name, command in found:
        found += [(f"{name} {k}", one) for k, one in getattr(command, "commands", {}).items()]
    return found


def _spellings(parameter):
    return [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]


def write_command_line(path):
    rows = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(command_line().items()))
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
