"""What a model is besides its weights, so that a resume can say when that has changed."""

import inspect
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from glassrun._core.attributes import SCALARS, own_attributes
from glassrun._torch.modules import named_modules, named_weights
from glassrun._util.errors import log, warn
from glassrun._util.redaction import is_redacted, redacted

_LIBRARIES = ("torch", "glassrun", "builtins", "typing", "abc")
_PYTHON = sys.implementation.cache_tag


def describe(model: nn.Module, loss: object) -> dict[str, Any]:
    modules = named_modules(model)
    settings = {
        (path, name): shown
        for path, module in modules.items()
        for name, value in {"class": type(module), **own_attributes(module)}.items()
        if name[0] != "_" and name != "training" and (shown := _shown(name, value))
    }
    weights = named_weights(model).items()
    settings |= {(name, "requires_grad"): str(one.requires_grad) for name, one in weights}
    classes = {cls for module in modules.values() for cls in type(module).__mro__}
    code: dict[str, int] = {}
    for cls in classes:  # Classes of one name are summed, so their order does not matter.
        code[cls.__name__] = code.get(cls.__name__, 0) + _code_digest(cls)
    of_loss = _code_digest(loss if isinstance(loss, FunctionType) else type(loss))
    return {"settings": settings, "python": _PYTHON, "code": code, "loss": of_loss}


def report_changes(
    then: Mapping[str, Any], now: Mapping[str, Any], by_training: Collection[Any]
) -> None:
    """`by_training` are the settings that hooks changed, which a reused module still has."""
    old, new = then["settings"], now["settings"]
    keys = [k for k in {**old, **new} if k not in by_training and old.get(k) != new.get(k)]
    keys = [k for k in keys if not is_redacted(new.get(k))]  # An older run has it in clear.
    retyped = {path for path, name in keys if name == "class"}
    # A library's next version may add an attribute, which changes nothing.
    keys = [k for k in keys if k[1] == "class" or (k[0] not in retyped and k in old and k in new)]
    lines = [
        f"{'.'.join(k).lstrip('.')}: {redacted(old.get(k, 'none'), k[1])} -> {new.get(k, 'none')}"
        for k in keys
    ]
    # Each version of Python compiles the same source to other code.
    if then["python"] == now["python"]:
        code = now["code"].items()
        lines += [f"the code of {k}" for k, digest in code if then["code"].get(k, digest) != digest]
        if then["loss"] != now["loss"]:
            log.info("The code of the loss has changed.")
    if lines:
        more = [f"and {len(lines) - 10} more"] * (len(lines) > 10)
        warn(
            "The weights fit, but the model is not as it was, so the run will not go on as it "
            "would have:\n  " + "\n  ".join(lines[:10] + more)
        )


def _shown(attribute: str, value: object) -> str | None:
    if type(value) in SCALARS or (type(value) is tuple and all(type(v) in SCALARS for v in value)):
        return repr(redacted(value, attribute))[:80]
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else None


def _code_digest(owner: Any) -> int:
    if owner.__module__.partition(".")[0] in _LIBRARIES:
        return 0
    members = vars(owner).items() if isinstance(owner, type) else [("", owner)]
    unwrapped = (getattr(one, "__func__", one) for _, one in sorted(members))
    seen: set[CodeType] = set()
    functions = (inspect.unwrap(one) for one in unwrapped if isinstance(one, FunctionType))
    return zlib.crc32(repr([list(_with_helpers(one, seen)) for one in functions]).encode())


def _with_helpers(function: Any, seen: set[CodeType]) -> Iterator[Any]:
    """A function's instructions, and those of the functions in its module that it names."""
    pending = [function.__code__] if isinstance(function, FunctionType) else []
    while pending:
        if (code := pending.pop()) in seen:
            continue
        seen.add(code)
        constants = [c for c in code.co_consts if type(c) in SCALARS and c != function.__doc__]
        yield code.co_code, code.co_names, constants
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for helper in map(function.__globals__.get, code.co_names):
            if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                pending.append(helper.__code__)
