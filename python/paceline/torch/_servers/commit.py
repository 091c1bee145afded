"""A step that the servers apply as a whole, once the norm of its gradient is known."""

import dataclasses
import math

import torch

from paceline.kvstore import Error, KVStore, Optimizer, Ticket, WholeStep
from paceline.torch._clipping import clipping_factor
from paceline.torch._scalers import latest_scale
from paceline.torch._waiting import wait

_LEAST_SCALE = torch.finfo(torch.float32).tiny  # below it, the inverse may overflow


class Commit:
    """Made before the step's first push. With `scaled`, an overflow only skips the step."""

    def __init__(self, store: KVStore, max_norm: float | None, scaled: bool) -> None:
        self.step = WholeStep()
        self.scaled = scaled
        self._store = store
        self._max_norm = max_norm
        # A residual outlives the scale. Other pushes need not wait for a GPU to tell what that is.
        self._taken_out = _checked(latest_scale()) if scaled and store.compresses else 1.0
        self._loss_scale = 1.0
        self._ticket: Ticket | None = None

    @property
    def is_made(self) -> bool:
        return self._ticket is not None

    def adapt(self, rule: Optimizer) -> Optimizer:
        if not self.scaled:
            return rule
        return dataclasses.replace(
            rule, rescale=rule.rescale / self._taken_out, skips_overflow=True
        )

    def make(self, rows_norm: float, loss_scale: float = 1.0) -> None:
        """After the last push. The step's sparse gradients, which no key has, count too."""
        self._loss_scale = _checked(loss_scale)
        self._ticket = self._store.commit(
            self.step,
            max_norm=self._max_norm,
            unscale=self._taken_out / loss_scale,
            other_norm=rows_norm / self._taken_out,
        )

    def factor_for_rows(self) -> float | None:
        """What clips and unscales those; None if the step is skipped."""
        if self.overflowed():
            return None
        return clipping_factor(self.step.norm, self._max_norm or math.inf) / self._loss_scale

    def abandon(self) -> None:
        if not self.is_made:
            self._ticket = self._store.commit(self.step, discard=True)

    def overflowed(self) -> bool:
        """Waits for the step's pushes, but not for its new weights. So does `norm`."""
        assert self._ticket is not None
        return self._ticket.overflowed()

    def norm(self, device: torch.device) -> float:
        """`device` may still be in the backward pass."""
        assert self._ticket is not None
        wait(self._ticket, device)
        return self.step.norm

    def require_finite(self, number: int) -> None:
        """For a step that no GradScaler has taken, although the script has one."""
        if self.scaled and self.overflowed():
            raise Error(
                f"the gradients of step {number} have a NaN or an infinity, and were not applied.\n"
                "  If the loss was scaled, call scaler.step(optimizer). If training diverged, "
                "lower the learning rate or lengthen the warm-up."
            )


def _checked(loss_scale: float) -> float:
    if not loss_scale >= _LEAST_SCALE:
        raise Error(
            f"step after step has overflowed, until GradScaler's scale fell to {loss_scale:.3g}, "
            "so training has diverged.\n  Lower the learning rate, or lengthen the warm-up."
        )
    return loss_scale
