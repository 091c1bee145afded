"""What the servers hold of one optimizer's sparse weights: a table for each, with its state."""

import dataclasses
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.kvstore import Error, LookUp, RowOptimizer, RowPush, Ticket, UsageError
from paceline.torch._backward import require_trainable
from paceline.torch._replica import Replica
from paceline.torch._servers.rules import check_group, row_rule_of, weights_in_tables
from paceline.torch._servers.served_optimizer import changed_in_async_mode
from paceline.torch._servers.sparse_weight import SparseWeight
from paceline.torch._sparse.rows import Rows
from paceline.torch._sparse.sums import RowSums


class RowUpdate:
    """Iterates over the weights that are served. A step goes through `stage`, `push`, `end_step`.

    A sync worker pushes only once it has heard every worker's ids. So all know of each row that
    changes, even if its worker is lost, and none is still reading the rows of the step before.
    """

    def __init__(
        self, replica: Replica, optimizer: torch.optim.Optimizer, local_gradients: bool
    ) -> None:
        self.staged: list[SparseWeight] = []
        self._optimizer = optimizer
        self._replica = replica
        self._job = replica.job
        self._store = replica.job.store
        self._local_gradients = local_gradients
        self._wanted: Container[int] = ()
        self._by_id: dict[int, SparseWeight] = {}
        # Of the staged.
        self._rules: list[RowOptimizer] = []
        self._own: list[Rows] = []
        self._sums: RowSums | None = None  # of the ids, or of the rows if their norm is needed
        self._summed: list[Rows] | None = None
        self._rewriters: tuple[Ticket, Any] | None = None  # of each; and then all workers
        self._refreshes: list[tuple[SparseWeight, LookUp | None]] = []  # None: all rows

    def __iter__(self) -> Iterator[SparseWeight]:
        return iter(self._by_id.values())

    def adopt_groups(self) -> None:
        self._wanted = weights_in_tables(self._optimizer, self._replica.model)

    def wants(self, parameter: nn.Parameter) -> bool:
        """Whether it is served here, as soon as it is trainable."""
        return id(parameter) in self._wanted

    def serves(self, parameter: nn.Parameter) -> bool:
        return id(parameter) in self._by_id

    def serve_trainable(self, also: Container[str] = ()) -> bool:
        """Collective. Gives tables to the weights that have come to need them, if any have."""
        names = self._replica.names
        new = [
            (names[id(parameter)], parameter, number, row_rule_of(self._optimizer, group))
            for number, group in enumerate(self._optimizer.param_groups if self._wanted else ())
            for parameter in group["params"]
            if self.wants(parameter) and not self.serves(parameter)
            if parameter.requires_grad or names[id(parameter)] in also
        ]
        for name, parameter, *_ in new:
            require_trainable(name, parameter)
        for number in {number for _, _, number, _ in new}:  # they may have been frozen until now
            check_group(self._optimizer, self._optimizer.param_groups[number], self._replica.model)
        declarations = []
        for name, parameter, number, rule in new:
            weight = self._by_id[id(parameter)] = SparseWeight(self._job, name, parameter, number)
            declarations.append(weight.declaration(rule))
            weight.loaded = not _is_unused(self._optimizer.state.get(parameter), rule)
            if not weight.loaded:
                self._optimizer.state.pop(parameter, None)
        self._job.keys.init_tables(declarations)
        return bool(new)

    def stage(self, steps: int, measures: bool) -> None:
        """Collective. Takes the gradients, after so many `steps`. `measures`: `norm` is to come."""
        if not self._by_id:
            return
        weights = list(self)
        self._rules = [self._rule_of(each) for each in weights]
        if self._store.is_async:
            self.publish_changes(steps)
        pairs = zip(weights, self._rules, strict=True)
        self._own = [each.stage(rule, not self._local_gradients) for each, rule in pairs]
        self.staged, self._summed = weights, None
        if self._store.is_async:
            return
        name = f"rows of '{weights[0].key}'"
        counts = np.array([*(each.is_rewritten() for each in weights), 1], np.int64)
        self._rewriters = self._store.all_reduce(f"changed {name}", counts), counts
        told = self._own if measures else map(_ids_alone, self._own)
        terms = [(each.length, rows) for each, rows in zip(weights, told, strict=True)]
        self._sums = RowSums(self._store, name, terms, mean=True)

    def norm(self, may_overflow: bool) -> float:
        """Of the staged gradients: of their mean, or in async mode of this worker's."""
        if not self.staged:
            return 0
        reduced = map(Rows.coalesced, self._own) if self._store.is_async else self._wait_for_sums()
        norms = [float(torch.linalg.vector_norm(x.values, dtype=torch.float64)) for x in reduced]
        for weight, norm in zip(self.staged, norms, strict=True):
            if not (may_overflow or math.isfinite(norm)):
                raise Error(
                    f"the gradient of '{weight.name}' has a NaN or an infinity, and the step was "
                    "not applied.\n  If training diverged, lower the learning rate or lengthen "
                    "the warm-up."
                )
        return math.hypot(*norms)

    def push(self, factor: float) -> None:
        """Collective. The staged gradients, times `factor`. A step that is skipped has no push."""
        is_async = self._store.is_async
        rewritten = [] if is_async else self._agree_on_changes()
        touched = [] if is_async else self._wait_for_sums()
        self._upload(rewritten)
        if not is_async and self._job.members.is_first:
            for weight, rows in zip(self.staged, touched, strict=True):
                if weight not in rewritten:
                    weight.write_changed_among(rows.ids)
        pushes = [
            RowPush(
                weight.table,
                rows.ids.numpy() if weight.has_gradient else None,
                rows.values.numpy() if weight.has_gradient else None,
                dataclasses.replace(rule, rescale=rule.rescale * factor),
                float(weight.has_gradient),
                "per_worker",
            )
            for weight, rule, rows in zip(self.staged, self._rules, self._own, strict=True)
            if weight.has_gradient or not is_async
        ]
        if pushes:
            self._store.push_rows(pushes)
        if not is_async:
            pairs = zip(self.staged, touched, strict=True)
            look_ups = self._store.look_up([(each.table, rows.ids.numpy()) for each, rows in pairs])
            self._refreshes = [
                (each, None if each in rewritten else look_up)
                for each, look_up in zip(self.staged, look_ups, strict=True)
            ]

    def end_step(self) -> None:
        """From now on, whoever uses a weight gets the result of the push."""
        staged, refreshes = self.staged, self._refreshes
        self.staged, self._refreshes, self._own, self._summed = [], [], [], None
        for weight, look_up in refreshes:
            if look_up is None:
                weight.fetch_all()
            else:
                weight.take(look_up)
        for weight in staged:
            weight.end_step()

    def publish_changes(self, steps: int) -> None:
        """Async, and collective if there are any: gives the servers what the script has changed."""
        rewritten = [each for each in self if each.is_rewritten()]
        if not (outdated := [each for each in self if each.loaded or each in rewritten]):
            return
        if steps > 0:
            raise changed_in_async_mode(outdated[0].name)
        self._upload(rewritten)
        self._store.barrier()
        for weight in rewritten:
            weight.fetch_all()

    def read_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """The entries of the optimizer's `state` that lie on the servers. Not collective."""
        return {
            each.parameter: state
            for each in self
            if not each.loaded and (state := each.read_state(self._rule_of(each)))
        }

    def give_state_back(self) -> None:
        for parameter, state in self.read_state().items():
            self._optimizer.state[parameter] = {
                name: values if name == "step" else values.to(parameter.dtype)
                for name, values in state.items()
            }

    def _rule_of(self, weight: SparseWeight) -> RowOptimizer:
        return row_rule_of(self._optimizer, self._optimizer.param_groups[weight.group])

    def _wait_for_sums(self) -> list[Rows]:
        if self._summed is None:
            assert self._sums is not None
            self._summed, self._sums = self._sums.wait(), None
        return self._summed

    def _agree_on_changes(self) -> list[SparseWeight]:
        assert self._rewriters is not None
        ticket, counts = self._rewriters
        ticket.wait()
        *changers, workers = counts
        for weight, count in zip(self.staged, changers, strict=True):
            if 0 < count < workers:
                raise UsageError(
                    f"workers disagree on '{weight.name}': the script has changed it on {count} of "
                    f"{workers}.\n  Load and change weights on all workers alike."
                )
        return [weight for weight, count in zip(self.staged, changers, strict=True) if count > 0]

    def _upload(self, rewritten: Sequence[SparseWeight]) -> None:
        """The servers get these weights, and the state that was loaded, as the first has them."""
        is_first = self._job.members.is_first
        for weight in rewritten if is_first else ():
            weight.write_weights()
        for weight in [each for each in self if each.loaded]:
            rule, state = self._rule_of(weight), self._optimizer.state.pop(weight.parameter, {})
            weight.check_state(rule, state)
            if is_first:
                weight.write_state(rule, state)
            weight.loaded = False


def _is_unused(state: dict[str, Any] | None, rule: RowOptimizer) -> bool:
    """Adagrad makes its state before the first step."""
    if not state:
        return True
    has_no_steps = "sum" in state and state["step"] == 0
    return bool(has_no_steps and state["sum"].eq(rule.initial_accumulator).all())


def _ids_alone(rows: Rows) -> Rows:
    return Rows(rows.ids, rows.values.new_zeros(len(rows.ids), 1))
