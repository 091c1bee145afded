"""Trains a PyTorch model on the workers of a job. See `DistributedOptimizer`."""

import torch

_OLDEST = (2, 4)

if tuple(int(number) for number in torch.__version__.split(".")[:2]) < _OLDEST:
    raise ImportError(
        f"paceline.torch needs PyTorch {_OLDEST[0]}.{_OLDEST[1]} or later, and this Python has "
        f"{torch.__version__}.\n  Upgrade it: pip install --upgrade torch"
    )

from paceline.torch.embedding import Embedding, EmbeddingBag, prefetch  # noqa: E402
from paceline.torch.loader import DataLoader  # noqa: E402
from paceline.torch.local_steps import LocalSteps  # noqa: E402
from paceline.torch.optimizer import DistributedOptimizer  # noqa: E402

__all__ = [
    "DataLoader",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "LocalSteps",
    "prefetch",
]
