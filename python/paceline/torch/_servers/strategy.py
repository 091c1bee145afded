"""Runs SGD, Adam or AdamW on the servers."""

import dataclasses
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from paceline.kvstore import Optimizer, UsageError
from paceline.torch._backward import AfterHooks, after_backward, require_trainable, untraced
from paceline.torch._forwards import forwards
from paceline.torch._private import step_in_place_of
from paceline.torch._replica import Replica
from paceline.torch._scalers import count_scalings
from paceline.torch._servers.arrival import arrivals
from paceline.torch._servers.commit import Commit
from paceline.torch._servers.overflow import Overflows
from paceline.torch._servers.parameter import ServedParameter
from paceline.torch._servers.rules import rule_of
from paceline.torch._servers.sent_gradient import SentGradient, second_gradient
from paceline.torch._strategy import Closure, Strategy
from paceline.torch._streams import Producers, on_idle_stream

_BUCKET_BYTES = 1 << 20
# A write through `.data` leaves no mark. Weights are compared wherever a script is likely to have
# made one, and all of them in these steps.
_FIRST_AUDITS = 2
_AUDIT_EVERY = 200


def _refuse_state(*_: object) -> NoReturn:
    raise UsageError(
        "optimizer.state lies on the servers.\n  Use state_dict() and load_state_dict()."
    )


class _StateOnServers:
    """Lightning walks `items()` before and after training, to move the state to a device."""

    was_walked = False

    def items(self) -> tuple[()]:
        self.was_walked = True
        return ()

    __contains__ = __getitem__ = __iter__ = __len__ = __setitem__ = _refuse_state
    clear = get = keys = pop = values = _refuse_state


class ServerUpdate(Strategy):
    """Pushes gradients in buckets as backward yields them, or with `local_gradients` in `step`."""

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
        self._store = store = job.store
        self._local_gradients = local_gradients
        self.overlaps = overlaps
        self._served: dict[int, ServedParameter] = {}  # by id; frozen parameters are not
        self._rules: list[Optimizer] | None = None  # of the groups, as backward found them
        self._commit: Commit | None = None  # of this step, from its first push, if it needs one
        self._last_commit: Commit | None = None  # of the latest that was applied
        self._has_scaler = False  # one has unscaled for this optimizer
        self._scalings = count_scalings()  # at the end of the last step
        self._steps = 0
        self._state = _StateOnServers()
        self._gradients = 0  # that backward has yielded in this step
        self._in_backward = False
        self._bucket: dict[int, ServedParameter] = {}  # that is being filled
        self._bucket_bytes = 0
        self._after_hooks = AfterHooks(self._send_bucket)
        self._producers = Producers()
        # Staged in this pass, but a GPU has yet to tell whether the script changed their weights.
        self._comparing: deque[ServedParameter] = deque()
        self._delegates = False
        self.adopt_group()
        agrees = local_gradients and not store.is_async and job.members.are_several
        self._overflows = Overflows(job, self.parameters) if agrees else None
        self._guards = [
            optimizer.register_step_pre_hook(partial(self._guard, "step")),
            optimizer.register_state_dict_pre_hook(partial(self._guard, "state_dict")),
            optimizer.register_load_state_dict_pre_hook(partial(self._guard, "load_state_dict")),
        ]
        self._watches_uses = overlaps or store.is_async
        if self._watches_uses:
            forwards.listen(arrivals.before_forward)
        # A sync worker that exits must not wait for the others. Its store skips the step.
        if store.is_async:
            job.before_end(self._skip_open_step)

    def on_gradient(self, parameter: nn.Parameter, accumulates: bool) -> None:
        self._after_hooks.catch_up()
        served = self._served.get(id(parameter))  # None: unfrozen since the last step
        if served is not None:
            served.require_arrived()
            if served.staged or id(parameter) in self._bucket:
                raise second_gradient(served.name)
            # The gradient that backward yields last belongs to the layer that forward needs first.
            served.priority = self._gradients = self._gradients + 1
        if accumulates:
            return
        if not self._in_backward:
            self._in_backward = True
            after_backward(self._end_pass)
            if self._overflows is not None:
                self._job.passes.join(self._overflows, parameter.device)
            # A plain optimizer may step first, and needs the gradients that only others have.
            if (others := self._replica.gradients) is not None and not others.are_frozen():
                others.join_pass(parameter.device)
        if served is not None and not self._local_gradients:
            self._bucket[id(parameter)] = served
            self._bucket_bytes += served.nbytes
            self._producers.add_current(parameter)
            if self._bucket_bytes >= _BUCKET_BYTES:
                self._after_hooks.request()

    @untraced
    def step(self, closure: Closure | None) -> Any:
        # A walk in the middle of training may have been meant to change the state.
        was_walked, self._state.was_walked = self._state.was_walked, False
        if was_walked and self._steps > 0:
            _refuse_state()

        def step() -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            self._update()
            return loss

        with self._delegating():
            return step_in_place_of(self.optimizer, step)

    def grad_norm(self) -> torch.Tensor | None:
        if self._last_commit is None or self.max_grad_norm is None:
            return None
        norm = self._last_commit.norm(next(self.parameters()).device)
        return torch.tensor(norm, dtype=torch.float64, device="cpu")

    @contextmanager
    def around_unscaling(self, scaler: torch.amp.GradScaler) -> Iterator[None]:
        """The servers unscale. The scaler only needs to hear whether they have skipped the step."""
        if self._local_gradients:
            yield
            return
        overflowed = self._commit_scaled(scaler)
        staged = [served for served in self._served.values() if served.staged]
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
        return id(parameter) in self._served

    def synchronize(self) -> None:
        for served in self._served.values():
            if not served.staged:
                served.synchronize()

    @property
    def state(self) -> Any:
        return self._state

    @state.setter
    def state(self, _: Any) -> None:
        _refuse_state()

    def state_dict(self) -> dict[str, Any]:
        fetched = self._read_state()
        self.optimizer.state.update(fetched)
        try:
            with self._delegating():
                return self.optimizer.state_dict()
        finally:
            for parameter in fetched:
                del self.optimizer.state[parameter]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The servers get the state with each parameter's next push."""
        self._require_between_steps("load_state_dict()")
        with self._delegating():
            self.optimizer.load_state_dict(state_dict)
        self._read_rules()
        for served in self._served.values():
            served.loaded = True

    def state_on_workers(self) -> dict[str, Any]:
        with self._delegating():
            state = super().state_on_workers()
        served = [each.name for each in self._served.values()]
        return {**state, "served": served, "steps": self._steps}

    def load_state_on_workers(self, state: dict[str, Any]) -> None:
        with self._delegating():
            super().load_state_on_workers(state)
        if self._serve_trainable(also=set(state["served"])):
            self._replica.route_gradients()
        for served in self._served.values():
            served.loaded = bool(self.optimizer.state.get(served.parameter))
        self._steps = state["steps"]

    def fetch_weights(self) -> None:
        for served in self._served.values():
            served.start_fetch()
        for served in self._served.values():
            served.end_fetch()

    def publish_changes(self) -> None:
        for served in self._served.values():
            served.compare()
        if outdated := [
            each for each in self._served.values() if each.loaded or each.is_rewritten()
        ]:
            self._upload(outdated, self._read_rules())
        self.fetch_weights()

    def is_all_on_servers(self) -> bool:
        return not any(served.may_be_changed() for served in self._served.values())

    def zero_grad(self, set_to_none: bool) -> None:
        super().zero_grad(set_to_none)
        for served in () if set_to_none else self._served.values():
            served.restore_zeros()

    def adopt_group(self) -> None:
        self._require_between_steps("add_param_group()")
        self._replica.require_free(self.parameters(), but_for=self)
        self._serve_trainable()

    def close(self) -> None:
        """The script's optimizer gets the servers' state, in the form that its step() needs."""
        self._skip_open_step()
        for parameter, state in self._read_state().items():
            group = self.optimizer.param_groups[self._served[id(parameter)].group]
            for name, values in state.items():
                if name != "step":
                    state[name] = values.to(parameter.dtype)
                elif group.get("fused") or group.get("capturable"):
                    state[name] = values.to(parameter.device)
            self.optimizer.state[parameter] = state
        self.synchronize()
        if self._watches_uses:
            forwards.forget(arrivals.before_forward)
        if self._overflows is not None:
            self._overflows.close()
        for guard in self._guards:
            guard.remove()

    def _serve_trainable(self, also: Container[str] = ()) -> bool:
        """Collective. Gives keys to the parameters that have come to need them, if any have."""
        new = [
            (self._replica.names[id(parameter)], parameter, number)
            for number, group in enumerate(self.optimizer.param_groups)
            for parameter in group["params"]
            if id(parameter) not in self._served and parameter.numel()
            if parameter.requires_grad or self._replica.names[id(parameter)] in also
        ]
        for name, parameter, _ in new:
            require_trainable(name, parameter)
        for name, parameter, number in new:
            served = ServedParameter(self._job, name, parameter, number, self.overlaps)
            served.loaded = bool(self.optimizer.state.get(parameter))
            self._served[id(parameter)] = served
        if new:
            self._job.keys.init([self._served[id(each)].declaration() for _, each, _ in new])
        return bool(new)

    def _send_bucket(self) -> None:
        bucket, self._bucket, self._bucket_bytes = list(self._bucket.values()), {}, 0
        self._producers.join(served.parameter.grad for served in bucket)
        for served in bucket:
            served.stage(self._audits())
            served.parameter.grad = SentGradient.of(served.name, served.parameter)
        # In the first step, whatever must be refused is refused before any weight has changed.
        if self._steps > 0:
            self._comparing.extend(served for served in bucket if served.is_compared)
            self._push([served for served in bucket if not served.is_compared])
            self._push_compared()

    def _push_compared(self) -> None:
        ready = []
        while self._comparing and not self._comparing[0].is_comparing():
            ready.append(self._comparing.popleft())
        # Their gradients are in place, and the rest of backward may be queued by now.
        self._push(ready, are_ready=True)

    def _end_pass(self) -> None:
        self._in_backward = False
        self._after_hooks.catch_up()
        self._send_bucket()
        # Only now does the GPU have all of its work, so that waiting for it costs nothing.
        while self._comparing:
            self._comparing[0].is_rewritten()
            self._push_compared()

    @untraced
    def _commit_scaled(self, scaler: torch.amp.GradScaler) -> bool:
        """Returns whether the step has overflowed."""
        self._has_scaler = True
        if self._commit is None or not self._commit.is_made:
            self._send_rest()
            if self._commit is None or not self._commit.scaled:
                raise UsageError(
                    "GradScaler was asked to unscale gradients that it has not scaled.\n"
                    "  Call scaler.scale(loss).backward() in every step."
                )
            self._commit.make(scaler.get_scale())
        overflowed = self._commit.overflowed()
        if not overflowed:
            self._last_commit = self._commit
        return overflowed

    def _update(self) -> None:
        if self._commit is not None and self._commit.is_made:
            rules = self._read_rules()
            for served in self._served.values():
                if served.staged and served.has_gradient:
                    served.require_untouched(rules[served.group])
        else:
            self._send_rest()
            if self._commit is not None:
                self._commit.make()
                self._commit.require_finite(self._steps)
                self._last_commit = self._commit
        self._end_step()

    def _send_rest(self) -> None:
        """Pushes what backward has not, so that every worker has pushed every key."""
        self._begin_pushes()
        rules = self._read_rules()
        # These come first, since a worker that made a backward pass has met the others there.
        if self._overflows is not None:
            self._overflows.catch_up()
        self._replica.before_update(self)
        if self._overflows is not None:
            self._overflows.before_step(self._steps)
        if self._serve_trainable():
            self._replica.route_gradients()
        for served in self._served.values():
            parameter = served.parameter
            if served.staged:
                served.require_untouched(rules[served.group])
            elif not self._store.is_async or parameter.grad is not None or parameter.requires_grad:
                # Even if it is frozen by now, another worker may have a gradient left for it.
                served.stage(self._audits())
        staged = [served for served in self._served.values() if served.staged]
        staged.sort(key=lambda served: -served.priority)
        self._rules, bucket, size = rules, [], 0
        # An async upload waits for all pushes, so none may come before it.
        in_one = self._store.is_async and self._steps == 0
        for served in staged:
            if served.rule is None:
                bucket.append(served)
                size += served.nbytes
            if (size >= _BUCKET_BYTES and not in_one) or served is staged[-1]:
                self._push(bucket)
                bucket, size = [], 0

    def _end_step(self) -> None:
        staged = [served for served in self._served.values() if served.staged]
        for served in sorted(staged, key=lambda served: -served.priority):
            served.end_step()
        self._steps += 1
        self._scalings = count_scalings()
        self._rules, self._commit, self._gradients = None, None, 0
        # A pass that has raised leaves these.
        self._in_backward, self._bucket, self._bucket_bytes = False, {}, 0
        self._comparing.clear()

    def _skip_open_step(self) -> None:
        """After a backward pass that no step() follows."""
        if self._commit is not None:
            self._commit.abandon()
            self._end_step()

    def _audits(self) -> bool:
        return self._steps < _FIRST_AUDITS or self._steps % _AUDIT_EVERY == 0

    def _begin_pushes(self) -> None:
        if self._rules is not None:
            return
        scaled = not self._local_gradients and (
            self._has_scaler or count_scalings() > self._scalings
        )
        if scaled or self.max_grad_norm is not None:
            self._commit = Commit(self._store, self.max_grad_norm, scaled)
        self._rules = self._read_rules()

    def _push(self, bucket: list[ServedParameter], are_ready: bool = False) -> None:
        if not bucket:
            return
        self._begin_pushes()
        rules, whole = self._rules, None if self._commit is None else self._commit.step
        assert rules is not None
        if outdated := [served for served in bucket if served.loaded or served.is_rewritten()]:
            self._upload(outdated, rules)
        calls = [served.push(rules[served.group], self._steps, whole) for served in bucket]
        with on_idle_stream(bucket[0].parameter.device) if are_ready else nullcontext():
            ticket = self._store.exchange(calls)
        for served in bucket:
            served.ticket = ticket

    def _upload(self, outdated: list[ServedParameter], rules: list[Optimizer]) -> None:
        """Gives the servers what the script has loaded or changed, as worker 0 has it."""
        store = self._store
        if store.is_async and self._steps > 0:
            raise UsageError(
                f"the weights or the optimizer's state of '{outdated[0].name}' were changed by the "
                "script, which would undo other workers' updates.\n  In async mode, load them "
                "before the first step."
            )
        for served in outdated:
            if not store.is_async:
                served.fence()
            state = self.optimizer.state.pop(served.parameter, {})
            if self._job.members.is_first:
                served.write(rules[served.group], state if served.loaded else None)
            served.loaded = False
        if store.is_async:
            store.wait_all()
            store.barrier()

    def _read_rules(self) -> list[Optimizer]:
        lags = self._store.is_async
        rules = [
            dataclasses.replace(rule_of(self.optimizer, group), compensates_staleness=lags)
            for group in self.optimizer.param_groups
        ]
        return rules if self._commit is None else [self._commit.adapt(rule) for rule in rules]

    def _read_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """The entries of the optimizer's `state` that lie on the servers. Not collective."""
        self._require_between_steps("state_dict()")
        rules = self._read_rules()
        return {
            served.parameter: state
            for served in self._served.values()
            if not served.loaded and (state := served.read_state(rules[served.group]))
        }

    def _require_between_steps(self, call: str) -> None:
        if any(served.rule is not None for served in self._served.values()):
            raise UsageError(
                f"{call} cannot come between backward() and step(), when the servers are already "
                "updating.\n  Call it after step()."
            )

    @contextmanager
    def _delegating(self) -> Iterator[None]:
        before, self._delegates = self._delegates, True
        try:
            yield
        finally:
            self._delegates = before

    def _guard(self, method: str, *_: object) -> None:
        if not self._delegates:
            raise UsageError(
                f"{method}() was called on the optimizer inside a DistributedOptimizer, whose "
                "update runs on the servers.\n  Call that of the DistributedOptimizer."
            )
