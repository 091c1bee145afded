"""Sends a step's gradients to the servers, in buckets."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from paceline.kvstore import KVStore, Optimizer
from paceline.torch._backward import AfterHooks
from paceline.torch._servers.commit import Commit
from paceline.torch._servers.parameter import ServedParameter
from paceline.torch._servers.sent_gradient import SentGradient, second_gradient
from paceline.torch._servers.served_optimizer import ServedOptimizer
from paceline.torch._streams import Producers, on_idle_stream

_BUCKET_BYTES = 1 << 20
# A write through `.data` leaves no mark. Weights are compared wherever a script is likely to have
# made one, and all of them in these steps.
_FIRST_AUDITS = 2
_AUDIT_EVERY = 200


class Pushes:
    """Those of the current step. Before its first, `make_commit` gives its Commit, if it needs one.

    Backward may `add` gradients. Then come `send_rest` and `end_step`.
    """

    def __init__(
        self, store: KVStore, served: ServedOptimizer, make_commit: Callable[[], Commit | None]
    ) -> None:
        self.commit: Commit | None = None
        self._store = store
        self._served = served
        self._make_commit = make_commit
        self._rules: list[Optimizer] | None = None  # of the groups, as backward found them
        self._gradients = 0  # that backward has yielded in this step
        self._bucket: dict[int, ServedParameter] = {}  # that is being filled
        self._bucket_bytes = 0
        self._after_hooks = AfterHooks(self._send_bucket)
        self._producers = Producers()
        # Staged in this pass, but a GPU has yet to tell whether the script changed their weights.
        self._comparing: deque[ServedParameter] = deque()

    def note_gradient(self, served: ServedParameter | None) -> None:
        """For each that backward yields, also if it is not served or is not to be sent yet."""
        self._after_hooks.catch_up()
        if served is None:
            return
        served.require_arrived()
        if served.staged or id(served) in self._bucket:
            raise second_gradient(served.name)
        # The gradient that backward yields last belongs to the layer that forward needs first.
        served.priority = self._gradients = self._gradients + 1

    def add(self, served: ServedParameter) -> None:
        self._bucket[id(served)] = served
        self._bucket_bytes += served.nbytes
        self._producers.add_current(served.parameter)
        if self._bucket_bytes >= _BUCKET_BYTES:
            self._after_hooks.request()

    def end_pass(self) -> None:
        self._after_hooks.catch_up()
        self._send_bucket()
        # Only now does the GPU have all of its work, so that waiting for it costs nothing.
        while self._comparing:
            self._comparing[0].is_rewritten()
            self._push_compared()

    def read_rules(self) -> list[Optimizer]:
        """As they are now, for a push in this step. From the first call on, it has its commit."""
        if self._rules is None:
            self.commit = self._make_commit()
        rules = self._served.read_rules()
        if self.commit is not None:
            rules = [self.commit.adapt(rule) for rule in rules]
        if self._rules is None:
            self._rules = rules
        return rules

    def send_rest(self, rules: list[Optimizer]) -> None:
        """Pushes what backward has not, so that every worker has pushed every key."""
        for served in self._served:
            parameter = served.parameter
            if served.staged:
                served.require_untouched(rules[served.group])
            elif not self._store.is_async or parameter.grad is not None or parameter.requires_grad:
                # Even if it is frozen by now, another worker may have a gradient left for it.
                served.stage(self._audits())
        staged = self._staged_by_priority()
        self._rules, bucket, size = rules, [], 0
        # An async upload waits for all pushes, so none may come before it.
        in_one = self._store.is_async and self._served.steps == 0
        for served in staged:
            if served.rule is None:
                bucket.append(served)
                size += served.nbytes
            if (size >= _BUCKET_BYTES and not in_one) or served is staged[-1]:
                self._push(bucket)
                bucket, size = [], 0

    def end_step(self) -> None:
        for served in self._staged_by_priority():
            served.end_step()
        self._served.steps += 1
        self._rules, self.commit, self._gradients = None, None, 0
        # A pass that has raised leaves these.
        self._bucket, self._bucket_bytes = {}, 0
        self._comparing.clear()

    def _staged_by_priority(self) -> list[ServedParameter]:
        return sorted(self._served.staged(), key=lambda served: -served.priority)

    def _audits(self) -> bool:
        return self._served.steps < _FIRST_AUDITS or self._served.steps % _AUDIT_EVERY == 0

    def _send_bucket(self) -> None:
        bucket, self._bucket, self._bucket_bytes = list(self._bucket.values()), {}, 0
        self._producers.join(served.parameter.grad for served in bucket)
        for served in bucket:
            served.stage(self._audits())
            served.parameter.grad = SentGradient.of(served.name, served.parameter)
        # In the first step, whatever must be refused is refused before any weight has changed.
        if self._served.steps > 0:
            self._comparing.extend(served for served in bucket if served.is_compared)
            self._push([served for served in bucket if not served.is_compared])
            self._push_compared()

    def _push_compared(self) -> None:
        ready = []
        while self._comparing and not self._comparing[0].is_comparing():
            ready.append(self._comparing.popleft())
        # Their gradients are in place, and the rest of backward may be queued by now.
        self._push(ready, are_ready=True)

    def _push(self, bucket: list[ServedParameter], are_ready: bool = False) -> None:
        if not bucket:
            return
        rules = self._rules or self.read_rules()
        whole = None if self.commit is None else self.commit.step
        self._served.upload_changes(bucket, rules)
        calls = [served.push(rules[served.group], self._served.steps, whole) for served in bucket]
        with on_idle_stream(bucket[0].parameter.device) if are_ready else nullcontext():
            ticket = self._store.exchange(calls)
        for served in bucket:
            served.ticket = ticket
