"""Loading a pretrained model without running its code, and choosing what of it trains."""

import importlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from glassrun import GlassrunError, download_pretrained

Tuning = Literal["frozen", "lora", "whole"]
FOLDER = "pretrained"
# No output that is used depends on these, and a weight with no gradient would stall DDP.
_UNUSED = ("pooler", "mask_token")


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise GlassrunError(
            f"This needs {error.name}, from the 'pretrained' extra. "
            'In your clone of glassrun, run: pip install ".[pretrained]"'
        ) from error


def folder_of(name: str, assets: Path) -> Path:
    """A run's own copy comes first, so that it needs neither the hub nor its cache."""
    return assets / FOLDER if (assets / FOLDER).is_dir() else download_pretrained(name)


def copy_into(assets: Path, source: Path) -> None:
    # Numbered folders hold the pooling and the last layers of a sentence-transformers model.
    for file in [*source.iterdir(), *source.glob("[0-9]_*/*")]:
        if file.suffix in (".json", ".safetensors", ".txt", ".model", ".jinja") and file.is_file():
            copy = assets / FOLDER / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


@contextmanager
def quietly() -> Iterator[None]:
    """transformers reports each head that is left behind, and draws a bar for every load."""
    logs = library("transformers.utils.logging")
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


def load(auto: str, folder: Path, **options: Any) -> Any:
    with quietly():
        try:
            return getattr(library("transformers"), auto).from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, **options
            )
        except (ValueError, OSError, ImportError, KeyError) as error:
            reason = " ".join(str(error).split())
            raise GlassrunError(
                f"transformers cannot load {folder} as {auto}, with none of the model's own "
                f"code: {reason:.300}"
            ) from error


def load_model(auto: str, folder: Path, dtype: torch.dtype | str = torch.float32) -> Any:
    """With the `dtype` "auto", the weights stay as they were saved."""
    options = {"use_safetensors": True, "dtype": dtype, "output_loading_info": True}
    # Kernels from the hub are code. transformers, or a model's choice of attention, may fetch them.
    options["use_kernels"] = False
    try:
        model, report = load(auto, folder, attn_implementation="sdpa", **options)
    except GlassrunError:
        model, report = load(auto, folder, attn_implementation="eager", **options)
    if missing := sorted(name for name in report["missing_keys"] if not _is_unused(name)):
        raise GlassrunError(f"{folder} lacks {len(missing)} weights of its model: {missing[0]}.")
    for part in (module for module in model.modules() if hasattr(module, "name_or_path")):
        part.name_or_path = ""  # A resumed run loads its own copy, which is no change.
        # Its own loss is not used, and without a name tracing the model prints a complaint.
        part.loss_type = part.loss_type or "ForCausalLM"
    return model


def _is_unused(name: str) -> bool:
    return any(part in name for part in _UNUSED)


def _is_never_called(model: Any, name: str) -> bool:
    """A state-space layer hands these layers' weights to its kernel, past any adapter."""
    parent, _, own = name.rpartition(".")
    return own in ("dt_proj", "out_proj") and hasattr(model.get_submodule(parent), "A_log")


def tune(model: Any, tuning: Tuning, rank: int) -> None:
    """Leave trainable only what `tuning` trains."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(tuning == "whole" and not _is_unused(name))
    if tuning == "lora":
        transposed = library("transformers.pytorch_utils").Conv1D
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, (nn.Linear, transposed)) and module is not head
            if not _is_unused(name) and not _is_never_called(model, name)
        }
        if not layers:
            raise GlassrunError("This model has no linear layers for LoRA. Tune it whole.")
        peft = library("peft")
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules=list(layers),
            fan_in_fan_out=any(isinstance(one, transposed) for one in layers.values()),
        )
        peft.inject_adapter_in_model(config, model)
    model.train(tuning != "frozen")
