"""Runs SGD, Adam or AdamW on the servers, and for sparse weights also Adagrad or SparseAdam."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from paceline.kvstore import UsageError
from paceline.torch._backward import after_backward, untraced
from paceline.torch._forwards import forwards
from paceline.torch._private import step_in_place_of
from paceline.torch._replica import Replica
from paceline.torch._scalers import count_scalings
from paceline.torch._servers.arrival import arrivals
from paceline.torch._servers.commit import Commit
from paceline.torch._servers.guard import Guard, StateOnServers, refuse_state
from paceline.torch._servers.overflow import Overflows
from paceline.torch._servers.parameter import ServedParameter
from paceline.torch._servers.pushes import Pushes
from paceline.torch._servers.row_update import RowUpdate
from paceline.torch._servers.sent_gradient import SentGradient
from paceline.torch._servers.served_optimizer import ServedOptimizer
from paceline.torch._servers.sparse_weight import SparseWeight
from paceline.torch._strategy import Closure, Strategy


class ServerUpdate(Strategy):
    """Pushes gradients in buckets as backward yields them, or with `local_gradients` in `step`.

    Sparse gradients always leave in `step`.
    """

    on_servers = True

    def __init__(
        self,
        replica: Replica,
        optimizer: torch.optim.Optimizer,
        local_gradients: bool,
        overlaps: bool,
    ) -> None:
        super().__init__(optimizer)
        self._replica = replica
        self._job = job = replica.job
        store = job.store
        self._local_gradients = local_gradients
        self.overlaps = overlaps
        self._rows = RowUpdate(replica, optimizer, local_gradients)
        self._served = ServedOptimizer(replica, optimizer, overlaps, self._rows.wants)
        self._pushes = Pushes(store, self._served, self._make_commit)
        self._last_commit: Commit | None = None  # of the latest step that was applied
        self._has_scaler = False  # one has unscaled for this optimizer
        self._scalings = count_scalings()  # at the end of the last step
        self._state = StateOnServers()
        self._in_backward = False
        self.adopt_group()
        agrees = local_gradients and not store.is_async and job.members.are_several
        self._overflows = Overflows(job, self.parameters) if agrees else None
        self._guard = Guard(optimizer)
        self._watches_uses = overlaps or store.is_async
        if self._watches_uses:
            forwards.listen(arrivals.before_forward)
        # A sync worker that exits must not wait for the others. Its store skips the step.
        if store.is_async:
            job.before_end(self._skip_open_step)

    def on_gradient(self, parameter: nn.Parameter, accumulates: bool) -> None:
        served = self._served.find(parameter)  # None: sparse, or unfrozen since the last step
        self._pushes.note_gradient(served)
        if accumulates:
            return
        if not self._in_backward:
            self._in_backward = True
            after_backward(self._end_pass)
            self.join_pass(parameter.device)
            # A plain optimizer may step first, and needs the gradients that only others have.
            if (others := self._replica.gradients) is not None and not others.are_frozen():
                others.join_pass(parameter.device)
        if served is not None and not self._local_gradients:
            self._pushes.add(served)

    def join_pass(self, device: torch.device) -> None:
        if self._overflows is not None:
            self._job.passes.join(self._overflows, device)

    @untraced
    def step(self, closure: Closure | None) -> Any:
        # A walk in the middle of training may have been meant to change the state.
        was_walked, self._state.was_walked = self._state.was_walked, False
        if was_walked and self._served.steps > 0:
            refuse_state()

        def step() -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._update()
            return loss

        with self._guard.lifted():
            return step_in_place_of(self.optimizer, step)

    def grad_norm(self) -> torch.Tensor | None:
        if self._last_commit is None or self.max_grad_norm is None:
            return None
        norm = self._last_commit.norm(next(self.parameters()).device)
        return torch.tensor(norm, dtype=torch.float64, device="cpu")

    @contextmanager
    def around_unscaling(
        self, scaler: torch.amp.GradScaler, rows_overflowed: bool
    ) -> Iterator[None]:
        """The servers unscale. The scaler only needs to hear whether they have skipped the step."""
        if self._local_gradients:
            yield
            return
        overflowed = self._commit_scaled(scaler, rows_overflowed)
        staged: list[ServedParameter | SparseWeight] = [*self._served.staged(), *self._rows.staged]
        # The scaler must find a gradient, even if only other workers had any.
        shown = [served for served in staged if served.has_gradient] or staged[:1]
        for served in shown:
            served.parameter.grad = sent = SentGradient.of(served.name, served.parameter)
            sent.overflowed = overflowed
        yield
        for served in shown:
            if not served.has_gradient:
                served.parameter.grad = None
        if overflowed:
            self._end_step()

    def serves(self, parameter: nn.Parameter) -> bool:
        return self._served.find(parameter) is not None or self._rows.serves(parameter)

    def synchronize(self) -> None:
        for served in self._served:
            if not served.staged:
                served.synchronize()
        for weight in self._rows:
            weight.synchronize()

    @property
    def state(self) -> Any:
        return self._state

    @state.setter
    def state(self, _: Any) -> None:
        refuse_state()

    def state_dict(self) -> dict[str, Any]:
        fetched = self._served.read_state() | self._rows.read_state()
        self.optimizer.state.update(fetched)
        try:
            with self._guard.lifted():
                return self.optimizer.state_dict()
        finally:
            for parameter in fetched:
                del self.optimizer.state[parameter]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The servers get the state with each parameter's next push."""
        self._served.require_between_steps("load_state_dict()")
        with self._guard.lifted():
            self.optimizer.load_state_dict(state_dict)
        self._served.read_rules()
        for served in self._all_served():
            served.loaded = True

    def state_on_workers(self) -> dict[str, Any]:
        with self._guard.lifted():
            state = super().state_on_workers()
        names = [served.name for served in self._all_served()]
        return {**state, "served": names, "steps": self._served.steps}

    def load_state_on_workers(self, state: dict[str, Any]) -> None:
        with self._guard.lifted():
            super().load_state_on_workers(state)
        if self._serve_trainable(also=set(state["served"])):
            self._replica.route_gradients()
        for served in self._all_served():
            served.loaded = bool(self.optimizer.state.get(served.parameter))
        self._served.steps = state["steps"]

    def fetch_weights(self) -> None:
        for served in self._served:
            served.start_fetch()
        for served in self._served:
            served.end_fetch()
        for weight in self._rows:
            arrivals.cancel(weight.parameter)
            weight.fetch_all()

    def publish_changes(self) -> None:
        self._rows.publish_changes(self._served.steps)
        for served in self._served:
            served.compare()
        self._served.upload_changes(list(self._served), self._served.read_rules())
        self.fetch_weights()

    def is_all_on_servers(self) -> bool:
        return not any(served.may_be_changed() for served in self._all_served())

    def zero_grad(self, set_to_none: bool) -> None:
        super().zero_grad(set_to_none)
        for served in () if set_to_none else self._all_served():
            served.restore_zeros()

    def adopt_group(self) -> None:
        self._served.require_between_steps("add_param_group()")
        self._replica.require_free(self.parameters(), but_for=self)
        self._rows.adopt_groups()
        self._serve_trainable()

    def close(self) -> None:
        self._skip_open_step()
        self._served.give_state_back()
        self._rows.give_state_back()
        self.synchronize()
        if self._watches_uses:
            forwards.forget(arrivals.before_forward)
        if self._overflows is not None:
            self._overflows.close()
        self._guard.close()

    def _all_served(self) -> list[ServedParameter | SparseWeight]:
        return [*self._served, *self._rows]

    def _serve_trainable(self, also: Container[str] = ()) -> bool:
        return any([self._served.serve_trainable(also), self._rows.serve_trainable(also)])

    def _end_pass(self) -> None:
        self._in_backward = False
        self._pushes.end_pass()

    def _make_commit(self) -> Commit | None:
        scaled = not self._local_gradients and (
            self._has_scaler or count_scalings() > self._scalings
        )
        is_whole = scaled or self.max_grad_norm is not None
        return Commit(self._job.store, self.max_grad_norm, scaled) if is_whole else None

    @untraced
    def _commit_scaled(self, scaler: torch.amp.GradScaler, rows_overflowed: bool) -> bool:
        """Returns whether the step has overflowed."""
        self._has_scaler = True
        if (commit := self._pushes.commit) is None or not commit.is_made:
            if (commit := self._send_rest()) is None or not commit.scaled:
                raise UsageError(
                    "GradScaler was asked to unscale gradients that it has not scaled.\n"
                    "  Call scaler.scale(loss).backward() in every step."
                )
            if rows_overflowed:
                commit.abandon()
                return True
            commit.make(self._rows.norm(may_overflow=True), scaler.get_scale())
        overflowed = commit.overflowed()
        if not overflowed:
            self._last_commit = commit
        return overflowed

    def _update(self) -> None:
        if (commit := self._pushes.commit) is not None and commit.is_made:
            rules = self._pushes.read_rules()
            for served in self._served.staged():
                if served.has_gradient:
                    served.require_untouched(rules[served.group])
        elif (commit := self._send_rest()) is not None:
            commit.make(self._rows.norm(may_overflow=commit.scaled))
            commit.require_finite(self._served.steps)
            self._last_commit = commit
        self._end_step()

    def _send_rest(self) -> Commit | None:
        """Collective. Returns the step's commit, if it needs one."""
        rules = self._pushes.read_rules()
        # These come first, since a worker that made a backward pass has met the others there.
        if self._overflows is not None:
            self._overflows.catch_up()
        self._replica.before_update(self)
        if self._overflows is not None:
            self._overflows.before_step(self._served.steps)
        if self._serve_trainable():
            self._replica.route_gradients()
        self._rows.stage(self._served.steps, measures=self._pushes.commit is not None)
        self._pushes.send_rest(rules)
        return self._pushes.commit

    def _end_step(self) -> None:
        if self._rows.staged:
            commit = self._pushes.commit
            if (factor := 1.0 if commit is None else commit.factor_for_rows()) is not None:
                self._rows.push(factor)
        self._pushes.end_step()
        self._rows.end_step()
        self._scalings = count_scalings()
        self._in_backward = False  # a pass that has raised leaves it set

    def _skip_open_step(self) -> None:
        """After a backward pass that no step() follows."""
        if self._pushes.commit is not None:
            self._pushes.commit.abandon()
            self._end_step()
