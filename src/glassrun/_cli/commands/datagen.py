"""`glassrun datagen`"""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from glassrun._cli.app import Imports, app
from glassrun._util.errors import GlassrunError, unknown_name

_OWN_FLAGS = ("--problem", "--data-dir", "--source", "--tmp-dir", "--force", "--import")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def datagen(
    context: typer.Context,
    problem: Annotated[
        str, Option("--problem", "--problems", help="See `glassrun list problems`.")
    ],
    data_dir: Annotated[Path, Option("--data-dir", "--output-data-dir", help="Where to write.")],
    source: Annotated[
        list[str] | None, Option("--source", "--input-data-dir", help="The raw file or folder.")
    ] = None,
    tmp_dir: Annotated[Path | None, Option(help="Where raw files are, or are downloaded.")] = None,
    force: Annotated[bool, Option("--force", help="Remake data that is up to date.")] = False,
    imports: Imports = None,
) -> None:
    """Write a problem's examples as TFRecord shards.

    A problem may take further flags, such as --label. `glassrun list problems` shows them.
    """
    import inspect

    from glassrun._datasets.datagen import datagen as write
    from glassrun._experiments import registry
    from glassrun._util.names import import_user_code
    from glassrun._util.settings import construct

    import_user_code(imports or ())
    problem_class = registry.problem(problem)
    accepted = inspect.signature(problem_class).parameters
    options = _further_flags(context.args)
    if source and "source" not in accepted:
        raise GlassrunError(f"The problem {problem!r} brings its own data, and takes no --source.")
    if source:
        options["source"] = source[0] if len(source) == 1 else source
    if tmp_dir is not None and "tmp_dir" in accepted:
        options["tmp_dir"] = tmp_dir
    for name in options.keys() - accepted.keys():
        flags = {*map(flag_of, accepted), *_OWN_FLAGS} - {flag_of(name)}
        raise unknown_name(f"flag for the problem {problem!r}:", flag_of(name), flags)
    splits = write(construct("option", problem_class, options), data_dir, force=force)
    for split, records in splits.items():
        print(f"{split}: {len(records)} examples")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _further_flags(arguments: list[str]) -> dict[str, Any]:
    """`--a 1 --b=2 --b 3 --c` as `{"a": "1", "b": ["2", "3"], "c": True}`."""
    values: dict[str, list[Any]] = {}
    name = None
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument[2:].partition("=")
            name = flag.replace("-", "_")
            values.setdefault(name, []).extend([value] if equals else [])
        elif name is None:
            raise GlassrunError(f"Unexpected {argument!r}. Give the raw data with --source.")
        else:
            values[name].append(argument)
    return {k: found if len(found) > 1 else (*found, True)[0] for k, found in values.items()}
