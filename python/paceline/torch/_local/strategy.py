"""Each worker runs the script's optimizer on its own gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline.torch._backward import untraced
from paceline.torch._local.momentum import momentum_of
from paceline.torch._local.shared_model import SharedModel
from paceline.torch._local.sharing import Sharing
from paceline.torch._replica import Replica
from paceline.torch._skipped_steps import around_scaler_steps
from paceline.torch._strategy import Closure, Strategy


class LocalUpdate(Strategy):
    """Of several optimizers of one model, the one that steps most often counts the model's steps.

    torch.compile may trace `step` and the script's optimizer.
    """

    def __init__(
        self,
        replica: Replica,
        optimizer: torch.optim.Optimizer,
        buffers: bool,
        on_skipped_step: Callable[[], None],
    ) -> None:
        super().__init__(optimizer)
        self._replica = replica
        self._job = job = replica.job
        self._sharing = Sharing.of(job)
        # Whether its next step is the model's: it has made the latest, or has stepped since then.
        self.counts = not replica.strategies
        if replica.shared is None:
            replica.shared = SharedModel(
                job, replica.model, replica.parameters, buffers, momentum_of(optimizer)
            )
            self._sharing.models.append(replica.shared)
        self._model = replica.shared
        self._steps = 0
        self._on_skipped_step = on_skipped_step
        self._stop_watching = around_scaler_steps(self._around_scaler_step)

    def on_gradient(self, parameter: nn.Parameter, accumulates: bool) -> None:
        """Gradients stay where they are."""

    def step(self, closure: Closure | None) -> Any:
        self._before_update()
        if closure is None:
            self.clip()
            loss = self.optimizer.step()
        else:
            loss = self.optimizer.step(partial(self._clipped, closure))
        self._after_update()
        return loss

    def serves(self, parameter: nn.Parameter) -> bool:
        return self._model.holds(self._replica.names.get(id(parameter), ""))

    def state_on_workers(self) -> dict[str, Any]:
        return {**super().state_on_workers(), "counts": self.counts}

    def load_state_on_workers(self, state: dict[str, Any]) -> None:
        """A joiner keeps the state that its optimizer began with, and takes only the settings."""
        own = {"state": self.optimizer.state_dict()["state"]}
        self.optimizer.load_state_dict(own | state["optimizer"])
        self.counts = state["counts"]

    def close(self) -> None:
        self._stop_watching()
        if len(self._replica.strategies) == 1:
            self._model.finish(together=not self._job.leases)
            self._sharing.models.remove(self._model)
            self._replica.shared = None

    def _around_scaler_step(self, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
        """A step that is skipped counts, since the other workers may take it."""
        before, result = self._steps, step()
        # A framework may have put a wrapper of its own around the DistributedOptimizer.
        if self._steps == before and optimizer.param_groups is self.optimizer.param_groups:
            self._before_update()
            self._after_update()
            self._on_skipped_step()
        return result

    def _clipped(self, closure: Closure) -> Any:
        with torch.enable_grad():
            loss = closure()
        self.clip()
        return loss

    @untraced
    def _before_update(self) -> None:
        self._replica.before_update(self)
        self._model.before_step()

    @untraced
    def _after_update(self) -> None:
        self._steps += 1
        self._sharing.note_step()
        if self.counts:
            for other in self._replica.strategies:
                assert isinstance(other, LocalUpdate)
                other.counts = False
            self._model.after_step(self._job.progress.weight_of_step())
        self.counts = True
        self._model.note_update()
