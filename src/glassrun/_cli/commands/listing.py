"""`glassrun list`"""

from typing import Annotated, Any

from typer import Argument

from glassrun._cli.app import Imports, app
from glassrun._util.errors import unknown_name

_SECTIONS = {"problems": "problem", "models": "model", "hparams": "hparams set"}


@app.command("list")
def list_names(
    what: Annotated[
        str | None,
        Argument(help="problems, models or hparams. A model's or set's name shows its values."),
    ] = None,
    imports: Imports = None,
) -> None:
    """List the registered problems, models and hparams sets."""
    import dataclasses

    from glassrun._util import names

    names.import_user_code(imports or ())
    if what is None or what in _SECTIONS:
        for title in [what] if what else _SECTIONS:
            entries = names.entries(_SECTIONS[title])
            print(f"{title}:")
            for name, entry in entries.items():
                print(f"  {name:{max(map(len, entries))}}  {_summary(title, name, entry)}".rstrip())
        return
    values = {
        name: one.recipe_class.hparams_class() for name, one in names.entries("model").items()
    }
    values |= {name: hparams for name, (_, hparams) in names.entries("hparams set").items()}
    if what not in values:
        raise unknown_name("thing to list", what, [*_SECTIONS, *values])
    for name, value in dataclasses.asdict(values[what]).items():
        print(f"{name}={list(value) if isinstance(value, tuple) else value}")


def _summary(title: str, name: str, entry: Any) -> str:
    import inspect

    from glassrun._cli.problem_flags import docstring_of, flag_of

    if title == "hparams":
        return f"for the model {entry[0]}"
    if title == "problems" and entry.name != name:
        return f"another name for {entry.name}"
    text = docstring_of(entry.recipe_class if title == "models" else entry).partition("\n")[0]
    flags = inspect.signature(entry).parameters if title == "problems" else ()
    return f"{text} [{' '.join(map(flag_of, flags))}]" if flags else text
