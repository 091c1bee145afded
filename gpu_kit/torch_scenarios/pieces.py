"""The small models, losses and optimizers that scenarios are made of."""

import copy
import io
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def perceptron(device: torch.device) -> Any:
    """An nn.Sequential, whose layers have attributes that only `Any` can describe."""
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)


def sgd(parameters: Iterable[Any]) -> Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.05)


def error(output: torch.Tensor) -> torch.Tensor:
    target = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    return (output.float() - target).square().mean()


def weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return copy.deepcopy(model.state_dict())


def saved(value: Any) -> Any:
    """What comes back from a file."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)
