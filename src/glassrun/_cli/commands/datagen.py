"""`glassrun datagen`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from glassrun._cli.app import Imports, ProblemName, app
from glassrun._cli.problem_flags import (
    TAKES_FURTHER_FLAGS,
    by_problem,
    explained,
    further_flags,
    refuse_unknown,
)
from glassrun._util.errors import GlassrunError


@app.command(context_settings=TAKES_FURTHER_FLAGS, add_help_option=False)
def datagen(
    context: typer.Context,
    problem: ProblemName = None,
    data_dir: Annotated[
        Path | None, Option("--data-dir", "--output-data-dir", help="The folder to write to.")
    ] = None,
    source: Annotated[
        list[str] | None, Option("--source", "--input-data-dir", help="The raw file or folder.")
    ] = None,
    tmp_dir: Annotated[Path | None, Option(help="Where raw files are, or are downloaded.")] = None,
    force: Annotated[bool, Option("--force", help="Remake data that is up to date.")] = False,
    imports: Imports = None,
    wants_help: Annotated[
        bool, Option("--help", "-h", help="Show this help, or the flags of the given --problem.")
    ] = False,
) -> None:
    """Write a problem's examples as TFRecord shards.

    A problem may take further flags, such as --label. `--problem NAME --help` explains them.

    Problems of text that are made together share a vocabulary:
    --problem web=text,code=text --source web=web.txt --source code=src
    """
    if wants_help and problem is None:
        print(context.get_help())
        return
    if problem is None or (data_dir is None and not wants_help):
        context.fail(f"Missing option '{'--data-dir' if problem else '--problem'}'.")
    import inspect

    from glassrun._data.choosing import constructed, problem_classes
    from glassrun._data.datagen import datagen as write
    from glassrun._util import names

    names.import_user_code(imports or ())
    classes = problem_classes(problem)
    if wants_help or data_dir is None:
        print(f"Usage: glassrun datagen --problem {problem} --data-dir DIR [FLAGS]\n")
        print("\n\n".join(map(explained, dict.fromkeys(classes.values()))))
        return
    accepted = {flag for one in classes.values() for flag in inspect.signature(one).parameters}
    options = further_flags(context.args, "Give the raw data with --source.")
    if source and "source" not in accepted:
        raise GlassrunError(f"The problem {problem!r} brings its own data, and takes no --source.")
    if source:
        options["source"] = source[0] if len(source) == 1 else source
    if tmp_dir is not None and "tmp_dir" in accepted:
        options["tmp_dir"] = tmp_dir
    unknown = {name: value for name, value in options.items() if name not in accepted}
    refuse_unknown(unknown, next(iter(classes.values())), context)
    if len(classes) > 1:
        options = {name: by_problem(name, value, classes) for name, value in options.items()}
    splits = write(constructed(classes, options), data_dir, force=force)
    for split, records in splits.items():
        print(f"{split}: {len(records)} examples")
