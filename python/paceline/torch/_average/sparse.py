"""Gradients that are averaged row by row."""

from collections.abc import Container, Mapping, Sequence

from torch import nn

from paceline.kvstore import KVStore
from paceline.torch._backward import require_no_graph, require_trainable
from paceline.torch._sparse.rows import Rows, has_rows, width_of
from paceline.torch._sparse.sums import RowSums


class SparseGradients:
    """Of some parameters, which are given by their ids. All workers make the same calls."""

    def __init__(
        self, store: KVStore, name: str, named: Mapping[int, tuple[str, nn.Parameter]]
    ) -> None:
        self.expected: list[int] = []  # those that the last pass needed
        self._store = store
        self._name = f"{name}, rows"
        self._named = named
        self._under_way: list[tuple[list[int], RowSums]] = []

    def start(self, keys: Sequence[int]) -> None:
        """Those that are not under way. A worker whose gradient is absent or dense has no rows."""
        started = {key for some, _ in self._under_way for key in some}
        if new := [key for key in keys if key not in started]:
            terms = [_term_of(*self._named[key]) for key in new]
            self._under_way.append((new, RowSums(self._store, self._name, terms, mean=True)))

    def finish(self, used: Container[int], also_dense: Container[int]) -> None:
        """The `used` get the mean. In those that are `also_dense`, `.grad` has the rest of it."""
        under_way, self._under_way = self._under_way, []
        for keys, sums in under_way:
            for key, rows in zip(keys, sums.wait(), strict=True):
                if key not in used:
                    continue
                _, parameter = self._named[key]
                mean = rows.as_gradient(parameter)
                if key in also_dense:
                    assert parameter.grad is not None
                    parameter.grad.add_(mean)
                else:
                    parameter.grad = mean


def _term_of(name: str, parameter: nn.Parameter) -> tuple[int, Rows]:
    require_trainable(name, parameter)
    gradient = parameter.grad
    if gradient is None or not has_rows(gradient):
        return len(parameter), Rows.none(width_of(parameter))
    require_no_graph(name, gradient)
    return len(parameter), Rows.of(gradient)
