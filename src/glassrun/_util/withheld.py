"""Gets back a setting that was stored without its secret, or says how to give it."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from glassrun._util.errors import GlassrunError
from glassrun._util.redaction import REDACTED, is_redacted, redacted

SECRETS_VARIABLE = "GLASSRUN_SECRETS"
_urls: dict[str, str] = {}  # Those that this process was given, by their stored form


def remember(url: str) -> str:
    """So that the process which stores a URL can go on using it."""
    if (stored := redacted(url)) != url:
        _urls[stored] = url
    return url


def given_again(value: Any, name: str = "") -> Any:
    """`value` with as many of its secrets as the environment has, as NAME=VALUE or in URLs."""
    if not is_redacted(value):
        return value
    try:
        entries = shlex.split(os.environ.get(SECRETS_VARIABLE, ""))
    except ValueError as error:
        raise GlassrunError(f"Cannot read {SECRETS_VARIABLE}: {error}.") from error
    if isinstance(value, Mapping):
        return {key: given_again(one, str(key)) for key, one in value.items()}
    named = [entry.partition("=")[2] for entry in entries if entry.startswith(f"{name}=")]
    if isinstance(value, list | tuple):
        return named or [given_again(one) for one in value]
    if named:
        return named[-1]
    for entry in entries:
        if (stored := redacted(entry)) != REDACTED:
            value = value.replace(stored, entry)
    return _urls.get(value, value)


def needed(value: Any, name: str = "") -> Any:
    """`value` with all of its secrets. `name` is the hparam's, and a URL has none."""
    if is_redacted(value := given_again(value, name)):
        raise withheld(value, name)
    return value


def withheld(value: Any, name: str = "") -> GlassrunError:
    if name:
        return GlassrunError(
            f"The hparam {name!r} is needed, and its secret was not stored. Give the hparam "
            f"again, or put NAME=VALUE in the environment variable {SECRETS_VARIABLE}."
        )
    return GlassrunError(
        f"{value} is needed, and its secret was not stored. Give the whole URL again, or put it "
        f"in the environment variable {SECRETS_VARIABLE}."
    )
