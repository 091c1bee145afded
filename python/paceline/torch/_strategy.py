"""What an algorithm of distributed training has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import nn

from paceline.torch._clipping import clip_by_norm

Closure = Callable[[], Any]


class Strategy(ABC):
    """Runs one optimizer of the script. By default that keeps its own state."""

    # Whether the servers hold its parameters. Those of others get the mean of their gradients.
    on_servers: ClassVar[bool] = False

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.has_stepped = True  # since the tracked loader's latest batch
        self.overlaps = False  # a step returns before its pushes are done
        self.max_grad_norm: float | None = None
        self._grad_norm: torch.Tensor | None = None

    @abstractmethod
    def on_gradient(self, parameter: nn.Parameter, accumulates: bool) -> None:
        """Backward has added to a parameter's `.grad`. If it `accumulates`, more is to come."""

    def join_pass(self, device: torch.device) -> None:  # noqa: B027
        """From within a backward pass, which may yield no gradient for its parameters."""

    @abstractmethod
    def step(self, closure: Closure | None) -> Any:
        """Returns the closure's loss."""

    def clip(self) -> None:
        """For a step that runs the script's optimizer, once `.grad` is what that is to apply."""
        if self.max_grad_norm is not None:
            self._grad_norm = clip_by_norm(self.parameters(), self.max_grad_norm)

    def grad_norm(self) -> torch.Tensor | None:
        return self._grad_norm

    def around_unscaling(
        self, scaler: torch.amp.GradScaler, rows_overflowed: bool
    ) -> AbstractContextManager[None]:
        """The scaler looks at `.grad` within it, and then calls `step` unless that overflowed.

        With `rows_overflowed`, those of a table have, and it skips the step whatever it finds.
        """
        return nullcontext()

    def serves(self, parameter: nn.Parameter) -> bool:
        """Whether its weights come from the servers, which keeps them equal on all workers."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Brings the model's weights up to date."""

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def state_on_workers(self) -> dict[str, Any]:
        """For a checkpoint or a joiner. Its "optimizer" lacks what the servers hold."""
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_on_workers(self, state: dict[str, Any]) -> None:
        """Collective, but for a joiner."""
        self.optimizer.load_state_dict(state["optimizer"])

    def fetch_weights(self) -> None:  # noqa: B027
        """Replaces the model's weights by the servers', if they have them."""

    def publish_changes(self) -> None:  # noqa: B027
        """Collective. Async: gives the servers now what the script has loaded or changed."""

    def is_all_on_servers(self) -> bool:
        """Whether they have its weights and its state as they are now."""
        return False

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def adopt_group(self) -> None:  # noqa: B027
        """The optimizer has got one more group of parameters. It may be refused."""

    def close(self) -> None:  # noqa: B027
        """Leaves the optimizer and the model fit for training without it."""

    def parameters(self) -> Iterator[nn.Parameter]:
        return (each for group in self.optimizer.param_groups for each in group["params"])
