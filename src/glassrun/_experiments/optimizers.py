"""The optimizers that a recipe's hparams ask for."""

from typing import Any

import torch
from torch import nn

from glassrun._data.info import DataInfo
from glassrun._tasks.hparams import HParams
from glassrun._torch.muon import Muon


def default_optimizer(model: nn.Module, hparams: HParams, data: DataInfo) -> Any:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    hidden = _hidden_matrices(model, data) if hparams.optimizer == "muon" else []
    hidden_ids = set(map(id, hidden))
    rest = [weight for weight in weights if id(weight) not in hidden_ids]
    # Decay would pull biases and gains towards a zero that means nothing for them.
    groups = [
        {"params": chosen, "weight_decay": decay}
        for decay, is_matrix in ((hparams.weight_decay, True), (0.0, False))
        if (chosen := [weight for weight in rest if (weight.ndim > 1) == is_matrix])
    ]
    rate, momentum = hparams.learning_rate, hparams.momentum
    if hparams.optimizer == "sgd":
        return torch.optim.SGD(groups, rate, momentum, nesterov=momentum > 0)
    if hparams.optimizer == "adadelta":
        return torch.optim.Adadelta(groups, rate, rho=0.95)
    adam = torch.optim.Adam if hparams.optimizer == "adam" else torch.optim.AdamW
    beta1 = 0.9 if hidden else momentum
    optimizers: list[Any] = [adam(groups, rate, (beta1, hparams.beta2), fused=True)]
    if hidden:
        rate, decay = hparams.muon_learning_rate, hparams.weight_decay
        optimizers.append(Muon(hidden, lr=rate, momentum=momentum, weight_decay=decay))
    return optimizers


def _hidden_matrices(model: nn.Module, data: DataInfo) -> list[nn.Parameter]:
    """Every trained matrix and filter but the embeddings and the output layer."""
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    sizes = {len(getattr(data.kind, "class_names", ()))}
    sizes |= {max((one.num_embeddings for one in embeddings), default=0)}
    widths = {one.embedding_dim for one in embeddings}
    # Where the model multiplies by its embeddings itself, the last layer only leads up to them.
    heads = [one for one in layers if embeddings and one.out_features in sizes - widths]
    heads = heads or [one for one in layers[-1:] if one.out_features not in widths - sizes]
    outer = {id(module.weight) for module in (*embeddings, *heads[-1:])}
    return [w for w in model.parameters() if w.ndim > 1 and w.requires_grad and id(w) not in outer]
