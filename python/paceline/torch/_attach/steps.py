"""Finds the steps of a script that does not report them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class Steps:
    """A step ends with `step()` of the leading optimizer, which is the first to take one.

    In a script with no optimizer, each backward pass that reduces is a step.
    """

    def __init__(self, on_end: Callable[[Optimizer | None], None]) -> None:
        self.has_optimizer = False
        self._on_end = on_end
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._followers: set[int] = set()  # the ids of those that have stepped since the leader
        self._stepping = False
        self._stepped_in_graph = False
        self._passes = 0  # in this step
        self._fewest_passes = 0  # in any step that had some
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    def note_pass(self) -> None:
        self._passes += 1

    def between_passes(self) -> None:
        if self._stepped_in_graph or (self._passes > 0 and not self.has_optimizer):
            self._end(None)

    def after_shadow_pass(self) -> None:
        """A rank that is out of inputs keeps count, since a step needs every worker's report."""
        if self._passes >= self._fewest_passes:
            self._end(None)

    # torch.compile may trace these two, and must find nothing in them that breaks its graph.

    def _before_update(self, *_: Any) -> None:
        self._stepping = True

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            self._stepped_in_graph = True
        elif self._stepping:  # once, if it has called another's step()
            self._stepping = False
            self._note_update(optimizer)

    def _note_update(self, optimizer: Optimizer) -> None:
        self.has_optimizer = True
        leader = self._leader()
        if leader is not None and optimizer is not leader and id(optimizer) not in self._followers:
            self._followers.add(id(optimizer))
            return
        if leader is not None and optimizer is not leader:
            self._end(optimizer)  # the leader has retired, so this one's first was a step too
        self._leader = weakref.ref(optimizer)
        self._followers.clear()
        self._end(optimizer)

    def _end(self, optimizer: Optimizer | None) -> None:
        if self._passes > 0:
            self._fewest_passes = min(self._fewest_passes or self._passes, self._passes)
        self._passes, self._stepped_in_graph = 0, False
        self._on_end(optimizer)


def learning_rate_of(optimizer: Optimizer | None) -> Any:
    groups = optimizer.param_groups if optimizer is not None else []
    rate = groups[0].get("lr") if groups else None
    is_number = (
        rate.numel() == 1 if isinstance(rate, torch.Tensor) else isinstance(rate, int | float)
    )
    return rate if is_number else None
