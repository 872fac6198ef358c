"""A model's LoRA adapters: taken out of it, or as a folder in peft's layout."""

import copy
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from glassrun import GlassrunError
from glassrun._recipes.pretrained import loading


def removed(model: Any, *, merge: bool = False) -> Any:
    """Changes `model` into a plain one. With `merge`, it still computes the same."""
    for name, module in [*model.named_modules()]:
        if hasattr(module, "base_layer"):
            if merge:
                module.merge()
            model.set_submodule(name, module.base_layer)
    vars(model).pop("peft_config", None)
    return model


def save(model: Any, base_name: str, folder: Path) -> None:
    if not hasattr(model, "peft_config"):
        raise GlassrunError(
            "This run was tuned whole, so it has no adapter. Export as huggingface."
        )
    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.inference_mode = base_name, True
    config.task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    # Servers expect names such as q_proj, which will do unless they name other layers too.
    adapted = {name for name, module in model.named_modules() if hasattr(module, "base_layer")}
    short = {name.rpartition(".")[2] for name in adapted}
    named = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    config.target_modules = sorted(short if named == adapted else adapted)
    config.save_pretrained(folder)
    state = loading.library("peft").get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {f"base_model.model.{name}": value for name, value in state.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


def load(base: Any, folder: Path) -> Any:
    model = loading.library("peft").PeftModel.from_pretrained(base, folder).get_base_model()
    model.generation_config = type(model.generation_config).from_pretrained(folder)
    return model
