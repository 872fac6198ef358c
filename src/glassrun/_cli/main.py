"""The entry point: normalises flags, and turns errors and warnings into plain messages."""

import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from glassrun._cli import commands
from glassrun._cli.app import app
from glassrun._util.errors import GlassrunError, GlassrunWarning, in_command
from glassrun._util.redaction import redacted


def main(arguments: Sequence[str] | None = None) -> None:
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}")
    with warnings.catch_warnings(), ExitStack() as cleanup:
        cleanup.callback(in_command.reset, in_command.set(True))
        _print_warnings_plainly()
        try:
            arguments = sys.argv[1:] if arguments is None else arguments
            app(_with_hyphens(arguments), "glassrun", obj=list(arguments))
        except BrokenPipeError:
            # The reader, such as `head`, has seen enough. Python would complain again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (GlassrunError, OSError) as error:
            if os.environ.get("GLASSRUN_TRACEBACK"):
                raise
            print(redacted(f"error: {error}"), file=sys.stderr)
            sys.exit(1)


def _with_hyphens(arguments: Sequence[str]) -> list[str]:
    """Spell `--data_dir=my_data` as `--data-dir=my_data`."""
    result: list[str] = []
    for position, argument in enumerate(arguments):
        if argument == "--":
            return [*result, *arguments[position:]]
        flag, equals, value = argument.partition("=")
        result.append(flag.replace("_", "-") + equals + value if flag[:2] == "--" else argument)
    return result


def _print_warnings_plainly() -> None:
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: object) -> None:
        if issubclass(category, GlassrunWarning):
            print(redacted(f"warning: {message}"), file=sys.stderr)
        else:
            show_others(message, category, *place)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]
    warnings.simplefilter("default", GlassrunWarning)
