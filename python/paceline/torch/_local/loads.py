"""Tells weights that a script has loaded for good from those that it has put back again."""

from collections.abc import Iterable

import torch


class LoadWatch:
    """From the first load after an update until `forget`, it keeps each parameter's sum."""

    def __init__(self) -> None:
        self.sums: torch.Tensor | None = None

    def before_load(self, parameters: Iterable[torch.Tensor]) -> None:
        if self.sums is None:
            self.sums = _sums_of(parameters)

    def has_changed(self, parameters: Iterable[torch.Tensor]) -> bool:
        return self.sums is not None and not torch.equal(self.sums, _sums_of(parameters))

    def forget(self) -> None:
        self.sums = None


def _sums_of(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    sums = [float(each.detach().sum(dtype=torch.float64)) for each in parameters]
    return torch.tensor(sums, dtype=torch.float64, device="cpu")
