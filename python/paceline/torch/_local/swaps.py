"""Notices that a script has put other weights in the place of those that it has trained."""

from collections.abc import Sequence

import torch

_TENSORS, _ELEMENTS = 7, 64
_TRIAL_STEPS = 16  # a comparison waits for the device


class SwapWatch:
    """An average of the weights is mostly copied in through `.data`, which leaves no other trace.

    So it keeps a few values from the latest update. It says nothing of a script that changes its
    weights after every update, as for a decay of its own.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._watched = parameters[:: max(-(-len(parameters) // _TENSORS), 1)]
        self._kept: list[torch.Tensor] = []
        self._trials = self._edited_steps = 0

    def after_update(self) -> None:
        self._kept = [_start_of(each).clone() for each in self._watched]

    def before_step(self) -> None:
        if self._kept and self._trials < _TRIAL_STEPS:
            self._trials += 1
            self._edited_steps += self._most_differ()
        self.forget()

    def forget(self) -> None:
        """Until the next update, since the weights change for another reason."""
        self._kept = []

    def is_swapped(self) -> bool:
        return bool(self._kept) and self._edited_steps < 2 and self._most_differ()

    def _most_differ(self) -> bool:
        pairs = zip(map(_start_of, self._watched), self._kept, strict=True)
        return 2 * sum(not torch.equal(now, kept.to(now)) for now, kept in pairs) > len(self._kept)


def _start_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((min(tensor.numel(), _ELEMENTS),), (1,))
