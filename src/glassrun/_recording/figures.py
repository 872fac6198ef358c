"""A step's figures: numbers on the host, and on a device tensors that are not waited for."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from glassrun._torch import private
from glassrun._torch.devices import Precision
from glassrun._torch.shards import local_part

Figure = Tensor | float
DEVICE_KINDS = ("cuda", "cpu", "mps", "xpu")
_SMALL = 1 << 14


def figure_of(value: Tensor) -> Figure:
    if type(value) is Tensor and value.is_cpu and not value.ndim and not value.is_complex():
        return value.item()
    mean = local_part(value.detach()).as_subclass(Tensor).real.float().mean()
    return mean.item() if mean.is_cpu else mean


def precision_now() -> Precision:
    for kind in DEVICE_KINDS:
        if torch.is_autocast_enabled(kind):
            return "float16" if torch.get_autocast_dtype(kind) is torch.float16 else "bfloat16"
    return "float32"


def joined_norm(norms: list[Figure]) -> Figure:
    return norms[0] if len(norms) == 1 else sum(one * one for one in norms) ** 0.5


def gradient_norm(optimizer: Optimizer) -> Figure:
    if torch.is_autocast_enabled("cpu"):  # It would take the products in 16 bits.
        with torch.autocast("cpu", enabled=False):
            return gradient_norm(optimizer)
    small, large = [], []
    away: dict[torch.device, list[Tensor]] = {}
    for gradient in [one.grad for group in optimizer.param_groups for one in group["params"]]:
        if gradient is None:
            continue
        if type(gradient) is not Tensor or gradient.is_sparse or gradient.requires_grad:
            gradient = local_part(gradient.detach())
            gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
        if not gradient.is_cpu:
            away.setdefault(gradient.device, []).append(gradient)
        elif gradient.dtype is torch.float32 and gradient.numel() <= _SMALL:
            small.append(gradient)
        else:
            large.append(gradient)
    norms: list[Figure] = [private.joint_norm(small), *map(_norm_on_host, large)]
    if away:
        first = next(iter(away))
        each = [one.float().to(first) for own in away.values() for one in private.foreach_norm(own)]
        norms.append(torch.linalg.vector_norm(torch.stack(each)))
    return joined_norm(norms)


def _norm_on_host(gradient: Tensor) -> float:
    if gradient.dtype is torch.float32 and gradient.is_contiguous():
        return float((flat := gradient.view(-1)).dot(flat).item() ** 0.5)
    return float(torch.linalg.vector_norm(gradient).item())
