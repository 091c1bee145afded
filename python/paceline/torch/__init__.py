"""Trains a PyTorch model on the workers of a job. See `DistributedOptimizer`."""

from paceline.torch.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
