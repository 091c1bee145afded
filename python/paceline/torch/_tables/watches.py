"""Lets tables take part in those calls of PyTorch that have no hooks."""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.torch._backward import untraced
from paceline.torch._scalers import watch_scalers
from paceline.torch._tables._private import add_overflow, awaits_unscaling
from paceline.torch._tables.first_broadcast import watch_new_wrappers
from paceline.torch._tables.placement import watch_ddp
from paceline.torch._tables.steps import TableSteps
from paceline.torch._tables.table import living, tables_among


@functools.cache
def watch_pytorch() -> None:
    """From the first table on, so a script that has none is left alone."""
    _watch_groups()
    _watch_zero_grad()
    _watch_unscaling()
    watch_new_wrappers()
    watch_ddp()


def _watch_groups() -> None:
    add_group = Optimizer.add_param_group  # which the constructor calls too

    @functools.wraps(add_group)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_group(self, param_group)
        if tables_among(self.param_groups[-1]["params"]):
            TableSteps.of(self).hold(self.param_groups[-1])

    Optimizer.add_param_group = untraced(add_param_group)  # type: ignore[method-assign]


def _watch_zero_grad() -> None:
    plain = nn.Module.zero_grad

    @untraced
    def clear_gradients(module: nn.Module) -> None:
        if any(table.gradients for table in living):
            for table in tables_among(module.parameters()):
                table.gradients.clear()

    @functools.wraps(plain)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        clear_gradients(self)
        plain(self, set_to_none)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]


def _watch_unscaling() -> None:
    watch_scalers()  # first, since the servers' update must hear of the rows' overflow
    scaler_class = torch.amp.GradScaler
    plain_unscale, plain_step = scaler_class.unscale_, scaler_class.step

    @functools.wraps(plain_unscale)
    def unscale(self: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        steps = TableSteps.find(optimizer)
        if steps is None or not awaits_unscaling(self, optimizer):
            plain_unscale(self, optimizer)
            return
        steps.unscale(self.get_scale())
        plain_unscale(self, optimizer)
        if add_overflow(self, optimizer, steps.overflowed):
            steps.clear_gradients()  # a fused optimizer is stepped all the same

    @functools.wraps(plain_step)
    def step(self: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        # A fused optimizer would be left to unscale by itself.
        if TableSteps.find(optimizer) is not None and awaits_unscaling(self, optimizer):
            self.unscale_(optimizer)
        return plain_step(self, optimizer, *args, **kwargs)

    scaler_class.unscale_ = unscale  # type: ignore[method-assign]
    scaler_class.step = step  # type: ignore[method-assign]
