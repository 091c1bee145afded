"""One weight with sparse gradients, whose update runs on the servers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.kvstore import LookUp, RowOptimizer, Table, TableInit, UsageError
from paceline.torch._backward import require_no_graph
from paceline.torch._digest import fingerprint, row_fingerprints
from paceline.torch._job import Job
from paceline.torch._private import without_subclass_functions, write_mark
from paceline.torch._servers.arrival import arrivals
from paceline.torch._servers.rules import row_state_arrays
from paceline.torch._servers.sent_gradient import SentGradient
from paceline.torch._sparse.rows import Rows, has_rows, width_of

_PIECE = 1 << 22  # elements at a time, where all rows travel


class SparseWeight:
    """The servers hold it as a table, and the parameter is this worker's copy of that.

    In sync mode each step brings the rows that any worker has touched. In async mode a look-up
    brings its own rows, and any other use brings all. A step goes through `stage` and `end_step`.
    """

    def __init__(self, job: Job, name: str, parameter: nn.Parameter, group: int) -> None:
        self.name = name
        self.parameter = parameter
        self.group = group
        self.key = job.names.take(name)
        self.loaded = False  # the optimizer's own state for it must replace that on the servers
        self.has_gradient = False
        self.length, self.width = len(parameter), width_of(parameter)
        self._shape = parameter.shape
        self._store = job.store
        self._cleared = False  # step() took its gradient away, where PyTorch would have left it
        self._suspect = False  # the script has made a write that leaves no mark
        # What tells of the script's writes. A second copy would be too large.
        self._mark = write_mark(parameter)
        self._whole: float | None = fingerprint(parameter)  # while no step has changed rows
        self._recent: tuple[torch.Tensor, torch.Tensor] | None = None  # the last step's rows
        self._as_served: torch.Tensor | None = None  # sync: each row's hash, as the servers gave it
        if not job.store.is_async:
            self._as_served = torch.cat([self._hashes_of(ids) for ids in self._pieces()])

    @property
    def table(self) -> Table:
        return self._store.table(self.key)

    def declaration(self, rule: RowOptimizer) -> TableInit:
        """The model file gets the weight from the model."""
        values = self._flat(self._weights()) if self._store.place == 0 else None
        return TableInit(
            self.key, self.length, self.width, optimizer=rule, values=values, saved=False
        )

    def stage(self, rule: RowOptimizer, takes_away: bool) -> Rows:
        """This worker's gradient."""
        gradient = self.parameter.grad
        self.has_gradient, self._cleared = gradient is not None, False
        if gradient is None:
            return Rows.none(self.width)
        require_no_graph(self.name, gradient)
        if rule.rule == "sparse_adam" and not has_rows(gradient):
            raise UsageError(
                f"'{self.name}' has a dense gradient, which SparseAdam does not take.\n"
                "  Give that parameter to Adam."
            )
        if takes_away:
            self.parameter.grad = SentGradient.of(self.name, self.parameter)
        return Rows.of(gradient)

    def end_step(self) -> None:
        parameter = self.parameter
        if isinstance(parameter.grad, SentGradient):
            parameter.grad, self._cleared = None, True
        if not self._store.is_async:
            return
        arrivals.cancel(parameter)
        self._whole = None
        if arrivals.can_watch(parameter):
            arrivals.expect(parameter, lambda _: self.fetch_all(), self._fetch_rows)
        else:
            self.fetch_all()

    def restore_zeros(self) -> None:
        """For `zero_grad(set_to_none=False)`, after which even an unused weight counts the step."""
        if self._cleared and self.parameter.grad is None:
            self.parameter.grad = Rows.none(self.width).as_gradient(self.parameter)
        self._cleared = False

    def take(self, look_up: LookUp) -> None:
        """Sync. It has all the rows that a step has changed."""
        self._recent = self._put(look_up)
        self._mark, self._whole = self._mark_now(), None

    def fetch_all(self) -> None:
        for ids in self._pieces():
            self._fetch_rows(ids)
        self._mark, self._recent = self._mark_now(), None
        self._whole = fingerprint(self._weights())

    def synchronize(self) -> None:
        """Puts the servers' weights in place, unless the script has changed this worker's."""
        if self._store.is_async and not self.is_rewritten():
            arrivals.cancel(self.parameter)
            self.fetch_all()

    def may_be_changed(self) -> bool:
        """Between steps: whether the script may have done something that the servers lack."""
        return self.loaded or self._suspect or self._mark != self._mark_now()

    def is_rewritten(self) -> bool:
        """Whether the script has changed weights, and the servers lack that."""
        weights, is_marked = self._weights(), self._mark != self._mark_now()
        if weights.shape != self._shape:
            raise UsageError(
                f"'{self.name}' now has the shape {tuple(weights.shape)}, and the servers hold "
                f"{tuple(self._shape)}.\n  To resize it, close() the DistributedOptimizer, and "
                "make another afterwards."
            )
        if self._whole is not None:
            differs = fingerprint(weights) != self._whole
        elif is_marked:
            differs = self._store.is_async or not all(map(self._is_as_served, self._pieces()))
        elif self._recent is not None:
            ids, rows = self._recent
            differs = not torch.equal(weights.index_select(0, ids), rows)
        else:
            differs = False
        self._suspect |= differs and not is_marked
        return differs

    def read_state(self, rule: RowOptimizer) -> dict[str, Any]:
        """Its entry in PyTorch's optimizer state."""
        state: dict[str, Any] = {}
        for index, name in enumerate(row_state_arrays(rule)):
            _, steps = self.table.read_state(index, np.zeros(1, np.int64), rule)
            if steps == 0 and rule.rule == "sparse_adam":
                return {}
            values = self._first_state(rule)
            for ids in self._pieces() if steps > 0 else ():
                rows, _ = self.table.read_state(index, ids.numpy(), rule)
                values.view(self.length, -1)[ids] = torch.from_numpy(rows)
            counted = steps if rule.rule == "sparse_adam" else values.new_tensor(steps)
            state |= {"step": counted, name: values.to(self.parameter.device)}
        return state

    def check_state(self, rule: RowOptimizer, state: dict[str, Any]) -> None:
        for name in state.keys() & row_state_arrays(rule):
            if state[name].shape != self.parameter.shape:
                raise UsageError(
                    f"the optimizer's state for '{self.name}' has the shape "
                    f"{tuple(state[name].shape)}, and the parameter has "
                    f"{tuple(self.parameter.shape)}"
                )

    def write_weights(self) -> None:
        weights = self._weights()
        for ids in self._pieces():
            self.table.write(ids.numpy(), self._flat(weights[ids])).wait()

    def write_changed_among(self, ids: torch.Tensor) -> None:
        """Sync. `is_rewritten` misses an unmarked write that spares the last step's rows."""
        assert self._as_served is not None
        if len(changed := ids[self._hashes_of(ids) != self._as_served[ids]]):
            self.table.write(changed.numpy(), self._flat(self._weights()[changed])).wait()

    def write_state(self, rule: RowOptimizer, state: dict[str, Any]) -> None:
        steps = int(state.get("step", 0))
        for index, name in enumerate(row_state_arrays(rule)):
            values = state[name] if name in state else self._first_state(rule)
            for ids in self._pieces():
                rows = self._flat(values[ids])
                self.table.write_state(index, ids.numpy(), rows, rule, steps).wait()

    def _weights(self) -> torch.Tensor:
        """A write to these leaves no mark, and does not spoil a graph that has saved them."""
        with without_subclass_functions():
            return self.parameter.data

    def _mark_now(self) -> tuple[int, int]:
        with without_subclass_functions():
            return write_mark(self.parameter)

    def _flat(self, rows: torch.Tensor) -> Any:
        return rows.detach().reshape(-1, self.width).to("cpu", torch.float32).contiguous().numpy()

    def _hashes_of(self, ids: torch.Tensor) -> torch.Tensor:
        weights = self._weights()
        rows = weights.index_select(0, ids.to(weights.device))
        return row_fingerprints(rows.reshape(-1, self.width))

    def _first_state(self, rule: RowOptimizer) -> torch.Tensor:
        first = rule.initial_accumulator
        return torch.full(self.parameter.shape, first, dtype=torch.float32, device="cpu")

    def _pieces(self) -> Iterator[torch.Tensor]:
        step = max(_PIECE // self.width, 1)
        for first in range(0, self.length, step):
            yield torch.arange(first, min(first + step, self.length), device="cpu")

    def _look_up(self, ids: torch.Tensor) -> LookUp:
        return self._store.look_up([(self.table, ids.cpu().numpy())])[0]

    def _fetch_rows(self, ids: torch.Tensor) -> None:
        self._put(self._look_up(ids))

    def _is_as_served(self, piece: torch.Tensor) -> bool:
        ids, rows = self._in_own_form(self._look_up(piece))
        return torch.equal(self._weights().index_select(0, ids), rows)

    def _put(self, look_up: LookUp) -> tuple[torch.Tensor, torch.Tensor]:
        ids, rows = self._in_own_form(look_up)
        self._weights().index_copy_(0, ids, rows)
        if self._as_served is not None:
            self._as_served[ids.cpu()] = row_fingerprints(rows.reshape(-1, self.width))
        return ids, rows

    def _in_own_form(self, look_up: LookUp) -> tuple[torch.Tensor, torch.Tensor]:
        weights = self._weights()
        rows = torch.from_numpy(look_up.wait()).view(len(look_up.ids), *weights.shape[1:])
        return torch.from_numpy(look_up.ids).to(weights.device), rows.to(weights)
