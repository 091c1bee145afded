"""Where the workers meet after a backward pass, which need not reach the same models on each."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch

from paceline.kvstore import UsageError
from paceline.torch._backward import after_backward
from paceline.torch._members import Members


class BackwardSum:
    """Adds up numbers over the workers after each backward pass, which all must have made."""

    def __init__(self, members: Members, name: str, count: int) -> None:
        self._members = members
        self._name = name
        self._updating = [0.0] * count + [1.0]

    def of(self, values: Sequence[float], device: torch.device) -> list[float]:
        """Collective."""
        *totals, workers_updating = self._members.reduce(self._name, [*values, 0], device=device)
        if workers_updating > 0:
            raise UsageError(
                "this worker has made more backward passes since its last step() than another, "
                "which is already updating its weights.\n  Run those that not all workers make "
                "under optimizer.no_sync(), and skip a step on all workers or on none."
            )
        return totals

    def end_step(self) -> None:
        """Collective, but it does not wait: only a worker in a further pass needs to hear it."""
        self._members.contribute(self._name, self._updating)


class Exchange(Protocol):
    """Something that the workers do together once they have their gradients."""

    def conclude(self, in_step: bool) -> None:
        """Collective. At the end of a backward pass, or else within `step()`."""


class Passes:
    """All workers conclude every exchange that any of them needs, in the order of `add`."""

    def __init__(self, members: Members, new_name: Callable[[], str]) -> None:
        self._members = members
        self._new_name = new_name
        self._exchanges: list[Exchange | None] = []  # None: removed since the last `add`
        self._needs: BackwardSum | None = None  # one exchange alone needs no agreement
        self._joined: set[Exchange] = set()  # by the pass that is running
        self._device = torch.device("cpu")

    def add(self, exchange: Exchange) -> None:
        """Collective."""
        self._exchanges = [*filter(None, self._exchanges), exchange]
        count = len(self._exchanges)
        self._needs = BackwardSum(self._members, self._new_name(), count) if count > 1 else None
        self._joined = set()

    def remove(self, exchange: Exchange) -> None:
        self._exchanges[self._exchanges.index(exchange)] = None

    def comes_first(self, exchange: Exchange) -> bool:
        return self._exchanges[0] is exchange

    def join(self, exchange: Exchange, device: torch.device) -> None:
        """From within a backward pass on that device, at whose end it is then concluded."""
        if not self._joined:
            after_backward(self._end_pass)
        self._joined.add(exchange)
        self._device = device

    def conclude_in_step(self, exchange: Exchange) -> None:
        """Collective. The other workers may be at the end of a pass that this one has not made."""
        self._conclude([exchange], in_step=True)

    def end_step(self) -> None:
        """Collective. This worker concludes nothing more before it updates its weights."""
        self._joined = set()  # which a pass that has raised leaves
        if self._needs is not None:
            self._needs.end_step()

    def _end_pass(self) -> None:
        joined, self._joined = self._joined, set()
        self._conclude(joined, in_step=False)

    def _conclude(self, needed: Collection[Exchange], in_step: bool) -> None:
        counts = [float(each in needed) for each in self._exchanges]
        if self._needs is not None:
            counts = self._needs.of(counts, self._device)
        for exchange, count in zip(self._exchanges, counts, strict=True):
            if exchange is not None and count > 0:
                exchange.conclude(in_step)
