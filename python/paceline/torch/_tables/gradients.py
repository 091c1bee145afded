"""The gradients of a table's rows, from backward until the step."""

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.torch._private import running_node
from paceline.torch._readback import Readback
from paceline.torch._tables._private import number_of_backward_pass

Ids = NDArray[np.int64]
Values = NDArray[np.float32]


class RowGradients:
    """A pass yields one for each look-up. They count once it reaches the table's handle, as a
    parameter's do once they are added to `.grad`. `torch.autograd.grad` stops short of that."""

    def __init__(self, padding: int | None) -> None:
        self._padding = padding
        self._yielded: dict[int, list[tuple[Ids, torch.Tensor]]] = {}  # by the number of the pass
        self._kept: list[tuple[Ids, Values | Readback]] = []

    def __bool__(self) -> bool:
        return bool(self._kept)

    @property
    def has_unkept(self) -> bool:
        return bool(self._yielded)

    def note(self, ids: Ids, gradient: torch.Tensor) -> None:
        self._yielded.setdefault(number_of_backward_pass(), []).append((ids, gradient))

    def keep(self, weight: float) -> None:
        """Those of the running pass. `weight` is that of this worker's batch in the mean."""
        yielded = self._yielded.pop(number_of_backward_pass(), [])
        # A sample that is another worker's must not even name its rows.
        for ids, gradient in yielded if weight > 0 else ():
            values = gradient.float() if weight == 1 else gradient.float() * weight
            self._kept.append((ids, values.numpy() if values.is_cpu else Readback(values)))

    def forget_unkept(self) -> None:
        if self._yielded and running_node() is None:
            self._yielded = {}

    def on_host(self) -> list[tuple[Ids, Values]]:
        """It waits for a GPU."""
        parts = []
        for ids, kept in self._kept:
            values = kept.wait().numpy() if isinstance(kept, Readback) else kept
            if self._padding is not None and not (wanted := ids != self._padding).all():
                parts.append((ids[wanted], values[wanted]))
            else:
                parts.append((ids, values))
        return parts

    def replace(self, parts: list[tuple[Ids, Values]]) -> None:
        self._yielded, self._kept = {}, list(parts)

    def clear(self) -> None:
        self._yielded, self._kept = {}, []

    def are_finite(self) -> bool:
        return all(np.isfinite(values).all() for _, values in self.on_host())

    def scale(self, factor: float) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self.replace([(ids, values * np.float32(factor)) for ids, values in self.on_host()])
