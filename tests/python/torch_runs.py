"""Runs one piece of training code twice: through Paceline, and as the one process it must equal.

A scenario is a function of a `Run`. Whatever it returns is compared.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.kvstore import KVStore
from paceline.torch import DistributedOptimizer

# The options of DistributedOptimizer, by the names that scenarios use.
MODES: dict[str, dict[str, Any]] = {
    "workers": {"update": "workers"},
    "servers": {"update": "servers"},
    "local": {"update": "servers", "local_gradients": True},
}

Loss = Callable[[int], torch.Tensor | None]  # of a rank; None: it makes no backward pass


class Run:
    """The reference: one process takes every worker's batch in turn, and follows their mean."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.ranks = range(workers)
        self._models: list[nn.Module] = []
        torch.manual_seed(0)

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        self._models.append(model)
        return optimizer

    def no_sync(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward(self, loss_of: Loss) -> torch.Tensor:
        """Returns the loss that the optimizer should see."""
        mean = torch.zeros(())
        # Worker 0 comes last, and only its pass may leave a trace in the buffers.
        for rank in reversed(self.ranks):
            before = [copy.deepcopy(dict(model.named_buffers())) for model in self._models]
            if (loss := loss_of(rank)) is not None:
                (loss / self.workers).backward()  # type: ignore[no-untyped-call]
                mean += loss.detach() / self.workers
            for model, buffers in zip(self._models, before, strict=True):
                if rank > 0:
                    model.load_state_dict(buffers, strict=False)
        return mean

    def close(self, optimizer: Optimizer) -> None:
        pass


class WorkerRun(Run):
    """One worker, whose first weights differ from the others'."""

    def __init__(self, store: KVStore, mode: str) -> None:
        super().__init__(store.num_workers)
        self.store = store
        self.opened: list[Optimizer] = []
        self._options = MODES[mode]
        torch.manual_seed(store.rank)

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        self.opened.append(
            DistributedOptimizer(optimizer, model, store=self.store, **self._options)
        )
        return self.opened[-1]

    def no_sync(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        assert isinstance(optimizer, DistributedOptimizer)
        return optimizer.no_sync()

    def backward(self, loss_of: Loss) -> torch.Tensor:
        loss = loss_of(self.store.rank)
        if loss is None:
            return torch.zeros(())
        loss.backward()  # type: ignore[no-untyped-call]
        return loss

    def close(self, optimizer: Optimizer) -> None:
        assert isinstance(optimizer, DistributedOptimizer)
        optimizer.close()


Scenario = Callable[[Run], Any]
SCENARIOS: list[tuple[Scenario, tuple[str, ...], float]] = []


def scenario(*modes: str, tolerance: float = 2e-5) -> Callable[[Scenario], Scenario]:
    """Registers a scenario for these modes, or for all."""

    def register(function: Scenario) -> Scenario:
        SCENARIOS.append((function, modes or tuple(MODES), tolerance))
        return function

    return register


def check(function: Scenario, store: KVStore, mode: str, tolerance: float) -> None:
    expected = function(Run(store.num_workers))
    run = WorkerRun(store, mode)
    actual = function(run)
    assert expected is not None
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        msg=lambda text: f"{function.__name__} with {mode}: {text}",
    )
    for optimizer in run.opened:
        run.close(optimizer)


def batch(rank: int, step: int, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(shape or (5, 4), generator=generator)


def error(output: torch.Tensor) -> torch.Tensor:
    target = torch.arange(output.numel()).sin().view(output.shape)
    return (output.float() - target).square().mean()


def perceptron() -> nn.Sequential:
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(parameters: Iterable[Any]) -> Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.05)


def losses(model: nn.Module, step: int, *shape: int) -> Loss:
    return lambda rank: error(model(batch(rank, step, *shape)))


def train(
    run: Run, model: nn.Module, optimizer: Optimizer, steps: Iterable[int], *shape: int
) -> dict[str, torch.Tensor]:
    for step in steps:
        optimizer.zero_grad()
        run.backward(losses(model, step, *shape))
        optimizer.step()
    return weights(model)


def weights(model: nn.Module) -> dict[str, torch.Tensor]:
    return copy.deepcopy(model.state_dict())
