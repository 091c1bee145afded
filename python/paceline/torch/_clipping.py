"""Clipping by the global norm, for gradients that lie on this worker."""

from collections.abc import Iterable

import torch

from paceline.torch._private import norms_of_many, scale_many

_TORCH_EPSILON = 1e-6


def clipping_factor(norm: float, max_norm: float) -> float:
    return min(1.0, max_norm / (norm + _TORCH_EPSILON))


def clip_by_norm(parameters: Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
    """As `clip_grad_norm_`, but in float64 like the servers, where no finite gradient overflows."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
            gradient = gradient.values()
        by_device.setdefault(gradient.device, []).append(gradient)
    if not by_device:
        return torch.zeros((), dtype=torch.float64)
    first = next(iter(by_device))
    with torch.no_grad():
        norms = [torch.stack(norms_of_many(each)).to(first) for each in by_device.values()]
        norm: torch.Tensor = torch.linalg.vector_norm(torch.cat(norms))
        factor = (max_norm / (norm + _TORCH_EPSILON)).clamp(max=1).float()
        for device, gradients in by_device.items():
            scale_many(gradients, factor.to(device))
    return norm
