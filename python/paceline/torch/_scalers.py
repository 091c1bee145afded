"""Learns whether the script scales its loss, and lets an optimizer take part in the unscaling."""

import functools
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

_seen = SimpleNamespace(scaler=None, scalings=0)


@functools.cache
def watch_scalers() -> None:
    """From now on. It covers the GradScalers that exist already."""
    scale, unscale = torch.amp.GradScaler.scale, torch.amp.GradScaler.unscale_

    @functools.wraps(scale)
    def watched_scale(self: torch.amp.GradScaler, outputs: Any) -> Any:
        if self.is_enabled():
            _seen.scaler = self
            _seen.scalings += 1
        return scale(self, outputs)

    @functools.wraps(unscale)
    def watched_unscale(self: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        # Wrappers such as Lightning's pass an attribute on.
        around = getattr(optimizer, "_around_unscaling", None) if self.is_enabled() else None
        context: AbstractContextManager[None] = nullcontext() if around is None else around(self)
        with context:
            unscale(self, optimizer)

    torch.amp.GradScaler.scale = watched_scale  # type: ignore[method-assign]
    torch.amp.GradScaler.unscale_ = watched_unscale  # type: ignore[method-assign]


def a_scaler_is_in_use() -> bool:
    return _seen.scaler is not None


def count_scalings() -> int:
    return int(_seen.scalings)


def latest_scale() -> float:
    """Of the scaler that has last scaled a loss. It waits for that one's device."""
    return 1.0 if _seen.scaler is None else float(_seen.scaler.get_scale())
