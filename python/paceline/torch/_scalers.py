"""Learns whether the script scales its loss, and so expects gradients that overflow."""

import functools
from types import SimpleNamespace
from typing import Any

import torch

_seen = SimpleNamespace(scaler=False)


@functools.cache
def watch_scalers() -> None:
    """From now on. It covers the GradScalers that exist already."""
    scale = torch.amp.GradScaler.scale

    @functools.wraps(scale)
    def watched(self: torch.amp.GradScaler, outputs: Any) -> Any:
        if self.is_enabled():
            _seen.scaler = True
        return scale(self, outputs)

    torch.amp.GradScaler.scale = watched  # type: ignore[method-assign]


def a_scaler_is_in_use() -> bool:
    return bool(_seen.scaler)
