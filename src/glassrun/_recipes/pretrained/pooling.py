"""How a text encoder makes one vector of its tokens' vectors: as it was trained to."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from glassrun import GlassrunError


def _weighted(hidden: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    total = weights.sum(1, keepdim=True).clamp_min(1)
    return (hidden * weights[..., None]).sum(1) / total**power


# From `[batch, time, width]` vectors, and `[batch, time]` flags of the tokens that are no padding.
# The order is that in which sentence-transformers joins several.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, real: hidden[:, 0],
    "max": lambda hidden, real: hidden.masked_fill(~real[..., None], -1e9).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda hidden, real: _weighted(hidden, real, 0.5),
    "weightedmean": lambda hidden, real: _weighted(hidden, real * real.long().cumsum(1)),
    "lasttoken": lambda hidden, real: _weighted(
        hidden, real & (real.long().cumsum(1) == real.sum(1, keepdim=True))
    ),
}


class Pooling(nn.Module):
    """With no `modes`, the model's own `pooler_output`. Any `layers` follow."""

    def __init__(self, modes: list[str], *layers: nn.Module) -> None:
        super().__init__()
        self.modes, self.layers = modes, nn.Sequential(*layers).requires_grad_(False)

    def forward(self, outputs: Any, real: Tensor) -> Tensor:
        pooled = [_MODES[mode](outputs.last_hidden_state, real) for mode in self.modes]
        vectors: Tensor = self.layers(torch.cat(pooled, 1) if pooled else outputs.pooler_output)
        return vectors


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors)


def pooling_of(folder: Path, backbone: Any) -> Pooling:
    """What a sentence-transformers folder states, or else what the model's class implies."""
    if steps := _steps(folder):
        (_, first), *others = steps
        return Pooling(_modes(first), *(_layer(kind, path) for kind, path in others))
    # The text half of a model such as CLIP pools by itself.
    if type(backbone).__name__.startswith(("CLIP", "Siglip", "MetaClip", "Aimv2")):
        return Pooling([])
    if "ForSequenceClassification" in str(backbone.config.architectures):
        is_causal = any(getattr(part, "is_causal", False) for part in backbone.modules())
        return Pooling(["lasttoken" if is_causal else "cls"])
    return Pooling(["mean"])


def _steps(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each module after the transformer."""
    if not (folder / "modules.json").is_file():
        return [("Pooling", path) for path in folder.glob("1_Pooling")]
    modules = _settings(folder / "modules.json")[1:]
    return [(one["type"].rpartition(".")[2], folder / one["path"]) for one in modules]


def _modes(folder: Path) -> list[str]:
    settings = _settings(folder / "config.json")
    named = settings.get("pooling_mode") or [
        mode
        for mode in _MODES
        if any(settings.get(f"pooling_mode_{mode}{end}") for end in ("", "_token", "_tokens"))
    ]
    modes = [named] if isinstance(named, str) else named
    if not modes or not _MODES.keys() >= set(modes):
        raise GlassrunError(f"{folder} names no pooling among {', '.join(_MODES)}.")
    return modes


def _layer(kind: str, folder: Path) -> nn.Module:
    if kind == "Normalize":
        return _Normalize()
    if kind != "Dense" or not (folder / "model.safetensors").is_file():
        raise GlassrunError(
            f"glassrun cannot apply the model's last step, {folder}. After the pooling it knows "
            "only Normalize, and Dense with weights in safetensors."
        )
    settings = _settings(folder / "config.json")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings["bias"])
    weights = load_file(folder / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): one for name, one in weights.items()})
    activation = settings["activation_function"].rpartition(".")[2]
    if activation not in ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"):
        raise GlassrunError(f"{folder} has the activation {activation}, which glassrun lacks.")
    return nn.Sequential(linear, getattr(nn, activation)())


def _settings(path: Path) -> Any:
    if not path.is_file():
        raise GlassrunError(f"{path} is missing, and it says how the model makes a text's vector.")
    return json.loads(path.read_bytes())
