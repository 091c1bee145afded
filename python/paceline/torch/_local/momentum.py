"""How long an optimizer remembers its gradients, which bounds the servers' own momentum."""

from torch import Tensor
from torch.optim import Optimizer


def momentum_of(optimizer: Optimizer) -> float:
    """The highest of its groups. Zero for an optimizer that has none, or calls it otherwise."""
    found = []
    for group in optimizer.param_groups:
        betas = group.get("betas")
        found += [group.get("momentum"), betas[0] if isinstance(betas, tuple | list) else betas]
    return max((float(each) for each in found if isinstance(each, float | Tensor)), default=0.0)
