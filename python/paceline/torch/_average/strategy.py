"""Each worker runs the script's optimizer on the mean of all workers' gradients."""

from numbers import Real
from typing import Any

import torch
from torch import nn

from paceline.torch._backward import untraced
from paceline.torch._readback import Readback
from paceline.torch._replica import Replica
from paceline.torch._strategy import Closure, Strategy

_LOSS = "loss of a closure"


class Average(Strategy):
    """torch.compile may trace `step` and the script's optimizer."""

    def __init__(self, replica: Replica, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._replica = replica

    def on_gradient(self, parameter: nn.Parameter, accumulates: bool) -> None:
        assert self._replica.gradients is not None
        self._replica.gradients.on_gradient(parameter, accumulates)

    def step(self, closure: Closure | None) -> Any:
        if closure is None:
            self._replica.before_update(self)
            self.clip()
            return self.optimizer.step()

        def averaged_closure() -> Any:
            with torch.enable_grad():
                loss = closure()
            self._replica.before_update(self)
            self.clip()
            return self._mean_loss(loss)

        return self.optimizer.step(averaged_closure)

    @untraced
    def _mean_loss(self, loss: Any) -> Any:
        """A line search must take the same turns on every worker."""
        members = self._replica.job.members
        if members.count == 1:
            return loss
        if not (loss.numel() == 1 if torch.is_tensor(loss) else isinstance(loss, Real)):
            members.contribute(_LOSS, [0])  # another worker may have one
            return loss
        own = float(Readback(loss) if torch.is_tensor(loss) else loss)
        (mean,) = members.reduce(_LOSS, [own * self._replica.job.weight / members.count])
        return torch.full_like(loss, mean) if torch.is_tensor(loss) else mean
