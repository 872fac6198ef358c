"""Exports in memory, compares the result with the model, and only then writes the file."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import glassrun
from glassrun._runs.outputs import check_output
from glassrun._runs.run import Run, Which, run_store
from glassrun._serving.export import interface, table
from glassrun._serving.export.folders import FOLDERS
from glassrun._serving.export.formats import FORMATS, exporters_silenced
from glassrun._serving.export.interface import Example, Served, shapes
from glassrun._serving.sources import model_of, task_of
from glassrun._tasks.tasks import EXAMPLE_ROWS
from glassrun._tasks.text import TextTask
from glassrun._torch.devices import CPU, device_of
from glassrun._torch.modules import evaluating
from glassrun._torch.nested import tensors_in
from glassrun._util.errors import GlassrunError, option, unknown_name
from glassrun._util.files import StrPath, output_file
from glassrun._util.settings import checked

_SETTINGS_FORMAT = 1
_TOLERANCE = 1e-4
# float32 has seven digits, so outputs such as prices can only agree in proportion.
_RELATIVE_TOLERANCE = 1e-5


def export(
    model: Run | nn.Module,
    path: StrPath,
    *,
    format: Literal["safetensors", "pt2", "onnx", "table", "huggingface", "peft", "ctranslate2"]
    | None = None,
    step: Which = None,
    example: Any = None,
    free_length: bool = False,
    length: int | None = None,
) -> float:
    """Write a model to `path`, and return the largest difference that its check found.

        export(Run("runs/digits"), "digits.onnx")
        export(model, "model.pt2", example=inputs)

    The export takes any batch size. That of a run also takes sequences of any length, unless
    `length` fixes one. A plain module needs an `example` batch, which is a tensor or a tuple of
    its arguments, and `free_length` lets their second axis vary too. By default the `format`
    follows the suffix of `path`; "table", "huggingface", "peft" and "ctranslate2" write folders.
    """
    path, length = Path(path), checked("argument", "length", length, PositiveInt | None)
    name = format or path.suffix.removeprefix(".").lower()
    if name not in (*FORMATS, *FOLDERS, "table"):
        raise unknown_name(
            "format" if format else f"{option('format')}, from the suffix",
            name,
            [*FORMATS, *FOLDERS, "table"],
        )
    if path.is_dir() and name in FORMATS:
        raise GlassrunError(f"{path} is not a file. Name the file to write, such as model.{name}.")
    if name == "table":
        table.check_suits(model)
    if length and name not in FORMATS:
        raise GlassrunError(f"An export as {name} takes any length. Leave out {option('length')}.")
    if isinstance(model, Run):
        check_output(path, run_store(model), step if isinstance(step, str | os.PathLike) else None)
    module = model_of(model, step)
    module = module if device_of(module) == CPU else copy.deepcopy(module).cpu()
    settings: dict[str, Any] = {"format": _SETTINGS_FORMAT, "version": glassrun.__version__}
    inputs, task = None, task_of(model if isinstance(model, Run) else None)
    if isinstance(model, Run):
        inputs = interface.made_up_example(task, module, length)
        settings |= interface.run_settings(model, task, module, step)
    if example is not None:
        inputs = interface.given_example(example, free_length)
    if inputs is None and name != "safetensors":
        raise GlassrunError(
            f"An export as {name} must know the model's input, and only a problem's kind tells "
            "it. In Python, give one batch: glassrun.export(model, path, example=inputs)."
        )
    served = Served(module, task, list(inputs.inputs) if inputs and example is None else ())
    with evaluating(served), exporters_silenced():
        # A folder holds no traced sizes, and a large vocabulary's logits take gigabytes.
        rows = 3 if name in FOLDERS else EXAMPLE_ROWS
        cases = [] if inputs is None else _cases(served, inputs, rows)

        def check(exported: Callable[..., Any], relative: float = _RELATIVE_TOLERANCE) -> float:
            return max((_difference(exported, *case, relative) for case in cases), default=0.0)

        if name in FOLDERS:
            return FOLDERS[name](served, path, check)
        with _refusing(f"The model cannot be exported as {name}"):
            file_format = FORMATS.get(name, FORMATS["onnx"])
            settings |= table.SETTINGS if name == "table" else {}
            content = file_format.write(served, inputs, json.dumps(settings))
            exported = file_format.load(served, content)
        difference = check(exported)
        if name == "table" and isinstance(model, Run):
            table.write_table(model, served, content, path)
            return difference
    with output_file(path) as file:
        file.write(content)
    return difference


def _cases(
    served: Served, example: Example, rows: int
) -> list[tuple[tuple[Tensor, ...], list[Tensor]]]:
    """Inputs of other sizes than the one that is traced, each with the model's outputs."""
    cases = []
    sizes = [(1, 1.0), (rows, 0.5)]  # The rows, and the share of each free length
    if isinstance(served.task, TextTask):
        sizes.append((1, 0.0))  # Generation starts from one token.
    for inputs in (example.sized(*size) for size in sizes):
        what = "With the first axis of each input as the batch, the model itself fails on inputs"
        with _refusing(f"{what} of shape {shapes(inputs)}"):
            cases.append((inputs, tensors_in(served(*inputs))))
    return cases


def _difference(
    exported: Callable[..., Any],
    inputs: tuple[Tensor, ...],
    expected: list[Tensor],
    relative: float,
) -> float:
    failed = f"The export fails its check on inputs of shape {shapes(inputs)}"
    with _refusing(failed):
        found = tensors_in(exported(*inputs))
    if shapes(found) != shapes(expected):
        raise GlassrunError(f"{failed}: it gives {shapes(found)}, not {shapes(expected)}.")
    largest = 0.0
    for theirs, ours in zip(found, expected, strict=True):
        if ours.isnan().any():
            raise GlassrunError(f"{failed}: the model itself gives NaN. Try another checkpoint.")
        theirs, ours = theirs.double(), ours.double()
        gap = float(torch.where(theirs == ours, 0, theirs - ours).abs().max())
        limit = max(_TOLERANCE, relative * float(ours.nan_to_num(0, 0, 0).abs().max()))
        if not gap <= limit:
            raise GlassrunError(
                f"{failed}: it differs from the model by {gap:.2g}, and the limit is {limit:.2g}. "
                "Look for randomness or state in the model's forward."
            )
        largest = max(largest, gap)
    return largest


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """The exporters raise errors of many types, with pages of text, around a short cause."""
    try:
        yield
    except GlassrunError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        text = str(cause).strip()
        reason = f"{type(cause).__name__}: {text.splitlines()[0] if text else ''}"
        if fixed := re.search(r"\.size\(\)\[(\d)\].{0,120}(specialized|constant)", text):
            reason = (
                "its Python code depends on the batch size, as a loop over the rows does."
                if fixed[1] == "0"
                else "its Python code depends on the length, as a loop over time steps does, so "
                f"the length cannot stay free. Fix one with {option('length')}, or export "
                "as safetensors."
            )
        raise GlassrunError(f"{what}: {reason}") from error
