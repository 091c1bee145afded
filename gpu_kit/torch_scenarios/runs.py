"""The two ways to run one piece of training code: through Paceline, and in plain PyTorch."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gpu_kit.torch_scenarios.modes import MODES
from gpu_kit.torch_scenarios.pieces import error, weights
from paceline.kvstore import KVStore
from paceline.torch import DistributedOptimizer

Loss = Callable[[int], torch.Tensor | None]  # of a rank; None: it makes no backward pass


class Run:
    """The reference: one process takes every worker's batch in turn, and follows their mean."""

    def __init__(self, workers: int, mode: str, device: torch.device) -> None:
        self.workers = workers
        self.ranks = range(workers)
        self.mode = mode
        self.device = device
        self._models: list[nn.Module] = []
        self._norms: dict[Optimizer, torch.Tensor] = {}
        torch.manual_seed(0)

    def wrap(
        self, optimizer: Optimizer, model: nn.Module, max_grad_norm: float | None = None
    ) -> Optimizer:
        self._models.append(model)
        if max_grad_norm is not None:
            optimizer.register_step_pre_hook(lambda *_: self._clip(optimizer, max_grad_norm))
        return optimizer

    def grad_norm(self, optimizer: Optimizer) -> Any:
        return self._norms.get(optimizer)

    def _clip(self, optimizer: Optimizer, limit: float) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        self._norms[optimizer] = nn.utils.clip_grad_norm_(parameters, limit).double()

    def no_sync(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward(self, loss_of: Loss) -> torch.Tensor:
        """Returns the loss that the optimizer should see."""
        mean = torch.zeros((), device=self.device)
        # Worker 0 comes last, and only its pass may leave a trace in the buffers.
        for rank in reversed(self.ranks):
            before = [copy.deepcopy(dict(model.named_buffers())) for model in self._models]
            if (loss := loss_of(rank)) is not None:
                (loss / self.workers).backward()
                mean += loss.detach() / self.workers
            for model, buffers in zip(self._models, before, strict=True):
                if rank > 0:
                    model.load_state_dict(buffers, strict=False)
        return mean

    def record(self, optimizer: Optimizer, loss: torch.Tensor) -> None:
        """The reference keeps no log."""

    def close(self, optimizer: Optimizer) -> None:
        """The reference's optimizers hold nothing back."""

    def batch(self, rank: int, step: int, *shape: int) -> torch.Tensor:
        """It waits for the current stream, as does any copy from pageable memory."""
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return torch.randn(shape or (5, 4), generator=generator).to(self.device)

    def losses(self, model: Callable[..., torch.Tensor], step: int, *shape: int) -> Loss:
        return lambda rank: error(model(self.batch(rank, step, *shape)))

    def train(
        self, model: nn.Module, optimizer: Optimizer, steps: Iterable[int], *shape: int
    ) -> dict[str, torch.Tensor]:
        for step in steps:
            optimizer.zero_grad()
            self.backward(self.losses(model, step, *shape))
            optimizer.step()
        return weights(model)


class WorkerRun(Run):
    """One worker, whose first weights differ from the others'."""

    def __init__(self, store: KVStore, mode: str, device: torch.device) -> None:
        super().__init__(store.num_workers, mode, device)
        self.store = store
        self._rank = store.rank  # the compiler of PyTorch 2.4 fails to trace the native store
        self.opened: list[Optimizer] = []
        self.notes: list[str] = []  # for the scenario's row
        torch.manual_seed(store.rank)

    def wrap(
        self, optimizer: Optimizer, model: nn.Module, max_grad_norm: float | None = None
    ) -> Optimizer:
        options = {**MODES[self.mode], "max_grad_norm": max_grad_norm}
        self.opened.append(DistributedOptimizer(optimizer, model, store=self.store, **options))
        return self.opened[-1]

    def grad_norm(self, optimizer: Optimizer) -> Any:
        assert isinstance(optimizer, DistributedOptimizer)
        return optimizer.grad_norm

    def no_sync(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        assert isinstance(optimizer, DistributedOptimizer)
        return optimizer.no_sync()

    def backward(self, loss_of: Loss) -> torch.Tensor:
        loss = loss_of(self._rank)
        if loss is None:
            return torch.zeros((), device=self.device)
        loss.backward()
        return loss

    def record(self, optimizer: Optimizer, loss: torch.Tensor) -> None:
        assert isinstance(optimizer, DistributedOptimizer)
        optimizer.record(loss=loss)

    def close(self, optimizer: Optimizer) -> None:
        assert isinstance(optimizer, DistributedOptimizer)
        optimizer.close()
