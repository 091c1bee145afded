"""DDP's sparse buckets, each of which is one weight's gradient."""

import torch
from torch.futures import Future

from paceline.kvstore import KVStore
from paceline.torch._sparse.rows import Rows
from paceline.torch._sparse.sums import RowSums


class SparseBuckets:
    """Those of one pass. They leave together, and need no keys."""

    def __init__(self) -> None:
        self._waiting: list[tuple[torch.Tensor, Future[torch.Tensor]]] = []
        self._sums: RowSums | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, gradient: torch.Tensor) -> Future[torch.Tensor]:
        self._waiting.append((gradient, Future()))
        return self._waiting[-1][1]

    def start(self, store: KVStore, divisor: int) -> None:
        """Collective."""
        # PyTorch sums a rank's repeats in an order of its own, on which DDP's last bits depend.
        own = [(len(each), Rows.of(each.float().coalesce())) for each, _ in self._waiting]
        terms = [(length, Rows(rows.ids, rows.values / divisor)) for length, rows in own]
        self._sums = RowSums(store, "DDP's sparse gradients", terms, mean=False)

    def receive(self) -> None:
        """DDP cannot take an error from a future, so the caller gets it."""
        waiting, sums, self._waiting, self._sums = self._waiting, self._sums, [], None
        results = [gradient for gradient, _ in waiting]
        try:
            if sums is not None:
                pairs = zip(sums.wait(), results, strict=True)
                results = [rows.as_gradient(like) for rows, like in pairs]
        finally:
            for (_, future), result in zip(waiting, results, strict=True):
                future.set_result(result)
