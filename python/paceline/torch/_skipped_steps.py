"""Shows GradScaler's steps, which on one worker may leave out the update that others make."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

# It gets the optimizer, and must make the step and return its result.
Around = Callable[[Optimizer, Callable[[], Any]], Any]

_arounds: list[Around] = []


def around_scaler_steps(around: Around) -> Callable[[], None]:
    """Returns the way to stop that."""
    _wrap_step()
    _arounds.append(around)
    return functools.partial(_arounds.remove, around)


@functools.cache
def _wrap_step() -> None:
    plain_step = torch.amp.GradScaler.step

    @functools.wraps(plain_step)
    def step(self: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(plain_step, self, optimizer, *args, **kwargs)
        for around in _arounds:
            call = functools.partial(around, optimizer, call)
        return call()

    torch.amp.GradScaler.step = step  # type: ignore[method-assign]
