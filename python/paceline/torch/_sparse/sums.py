"""Sums rows over the workers."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from paceline._native import RowSum
from paceline.kvstore import KVStore, native_of
from paceline.torch._sparse.rows import Rows


class RowSums:
    """For several weights at once. Those of one width travel as one, stacked on each other."""

    def __init__(
        self, store: KVStore, name: str, terms: Sequence[tuple[int, Rows]], mean: bool
    ) -> None:
        """Collective, and does not wait. Each term has a weight's length, and this worker's rows.

        The rows are copied. A `mean` is over the workers present. NaN and infinity pass.
        """
        by_width: dict[int, list[int]] = {}
        for number, (_, rows) in enumerate(terms):
            by_width.setdefault(rows.values.shape[1], []).append(number)
        self._stacks: list[tuple[int, list[int], list[int], RowSum]] = []
        for width, numbers in by_width.items():
            starts = list(itertools.accumulate((terms[n][0] for n in numbers), initial=0))
            parts = [terms[number][1] for number in numbers]
            ids = [part.ids.numpy() + start for part, start in zip(parts, starts, strict=False)]
            values = [part.values.numpy() for part in parts]
            call = native_of(store).all_reduce_rows(
                f"{name} of width {width}",
                np.concatenate(ids),
                np.concatenate(values) if len(values) > 1 else values[0],
                width,
                mean,
            )
            self._stacks.append((width, numbers, starts, call))

    def wait(self) -> list[Rows]:
        """For each term, every id that any worker gave, once and in ascending order."""
        sums: dict[int, Rows] = {}
        for width, numbers, starts, call in self._stacks:
            count = call.count()
            ids, values = np.empty(count, np.int64), np.empty((count, width), np.float32)
            call.copy_to(ids, values)
            parts = itertools.pairwise(np.searchsorted(ids, starts))
            for number, start, (first, end) in zip(numbers, starts, parts, strict=False):
                own_ids = torch.from_numpy(ids[first:end] - start)
                sums[number] = Rows(own_ids, torch.from_numpy(values[first:end]))
        return [sums[number] for number in range(len(sums))]
