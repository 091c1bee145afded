"""Replaces each worker's gradients by their mean, while backward runs."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from paceline.kvstore import UsageError
from paceline.torch._average.bucket import Bucket
from paceline.torch._average.sparse import SparseGradients
from paceline.torch._backward import AfterHooks, require_trainable
from paceline.torch._job import Job
from paceline.torch._layout import Layout
from paceline.torch._passes import BackwardSum
from paceline.torch._private import write_mark
from paceline.torch._sparse.rows import has_rows

Named = tuple[str, nn.Parameter]

# Many buckets overlap backward well, and each costs some work.
_BUCKETS = 16
_LEAST_BUCKET_BYTES = 1 << 20
_MOST_BUCKET_BYTES = 25 << 20

# One sum for each parameter counts the workers whose gradient is new, is dense, and is sparse.
_NEW, _DENSE, _SPARSE = 1, 1 << 16, 1 << 32


class Gradients:
    """When `backward()` returns, each `.grad` of these parameters is the mean over the workers.

    A worker that has no gradient for a parameter counts as zero. If none has, `.grad` stays None.

    All workers must start the same buckets in the same order, although each knows only its own
    gradients. So those that the last pass needed leave during this one, each once it is full and
    its turn has come. After the pass the workers count each parameter's users, and send the rest.
    A parameter joins a bucket, and gets a key, only once it has had a dense gradient.

    Sparse gradients travel by row, and their mean is sparse unless some worker's is dense.
    """

    def __init__(self, job: Job, parameters: Sequence[Named]) -> None:
        self._job = job
        self._named = {id(parameter): (name, parameter) for name, parameter in parameters}
        self._parameters = [parameter for _, parameter in parameters]
        self._name = job.names.take("parameters in use")
        self._totals = BackwardSum(job.members, self._name, len(parameters) + 2)
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[int, Bucket] = {}  # by the id of a parameter
        self._expected: list[Bucket] = []
        self._started: list[Bucket] = []
        self.sparse = SparseGradients(job.store, self._name, self._named)
        self._arrivals: dict[int, int] = {}  # the order of this pass's gradients, by id
        self._after_hooks = AfterHooks(self._start_full_buckets)
        self._in_backward = False
        self._averaged = False  # since the last step, and with nothing added since
        self._others_are_in_step = False
        self._stepped: set[int] = set()  # the ids of the optimizers that have used these means
        self._follows_another = False  # the optimizer that is stepping is not the first of those
        self._noted: dict[int, tuple[weakref.ref[torch.Tensor], object]] = {}
        job.passes.add(self)

    def close(self) -> None:
        self._job.passes.remove(self)

    def arrangement(self) -> dict[str, Any]:
        """The buckets' parameters and keys, and what the next pass starts unasked."""
        self._drop_outdated_buckets()
        buckets = [
            ([name for name, _ in bucket.parameters], bucket.keys, bucket in self._expected)
            for bucket in self._buckets
        ]
        return {"buckets": buckets, "sparse": [self._named[key][0] for key in self.sparse.expected]}

    def adopt(self, arrangement: dict[str, Any]) -> None:
        """For a joiner, which has no buckets yet."""
        parameters = dict(self._named.values())
        self.sparse.expected = [id(parameters[name]) for name in arrangement["sparse"]]
        for names, keys, is_expected in arrangement["buckets"]:
            self._add_bucket([(name, parameters[name]) for name in names], keys)
            if is_expected:
                self._expected.append(self._buckets[-1])

    def are_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self._parameters)

    def on_gradient(self, parameter: nn.Parameter, accumulates: bool) -> None:
        self._after_hooks.catch_up()
        self._averaged = False
        if accumulates:
            return
        if id(parameter) in self._arrivals:
            raise UsageError(
                f"'{self._named[id(parameter)][0]}' got a second gradient while its first was "
                "being exchanged.\n  If it is shared between checkpointed segments, pass "
                "use_reentrant=False. After a backward() that has raised, training cannot go on."
            )
        self.join_pass(parameter.device)
        self._arrivals[id(parameter)] = len(self._arrivals)
        if (bucket := self._bucket_of.get(id(parameter))) is not None:
            bucket.note_gradient(parameter)
            if bucket.awaited == 0:
                self._after_hooks.request()

    def join_pass(self, device: torch.device) -> None:
        """From within a backward pass, at whose end the gradients are then averaged."""
        if not self._in_backward:
            self._in_backward = True
            self._drop_outdated_buckets()
            self._job.passes.join(self, device)

    def before_update(self, optimizer: object) -> None:
        """Averages what backward has not: it ran under `no_sync`, or not on this worker."""
        if not self._averaged:
            self._follows_another = bool(self._stepped) and id(optimizer) not in self._stepped
            self._job.passes.conclude_in_step(self)
            self._follows_another = False
        elif self._others_are_in_step and not all(map(self._is_as_noted, self._parameters)):
            raise UsageError(
                "this worker changed its gradients after backward(), as clipping does, but another "
                "went to step() without a backward(), so their updates would differ.\n"
                "  Call backward() on every worker in every step, if need be on 0 * loss."
            )
        self._totals.end_step()

    def after_step(self, optimizer: object, others_may_follow: bool) -> None:
        self._averaged = False
        if others_may_follow:
            self._stepped.add(id(optimizer))
            self._note()

    def conclude(self, in_step: bool) -> None:
        only_changed = self._follows_another
        if not self._in_backward:
            self._drop_outdated_buckets()
        if not in_step:
            self._after_hooks.catch_up()
            self._start_expected()
        mine = [self._count(each, only_changed) for each in self._parameters]
        device = self._parameters[0].device
        *users, in_backward, in_steps = self._totals.of([*mine, not in_step, in_step], device)
        counts = {key: n for key, n in zip(self._named, users, strict=True) if n % _DENSE > 0}
        used = {key for key, count in counts.items() if count % _SPARSE >= _DENSE}
        in_rows = [key for key, count in counts.items() if count >= _SPARSE]
        if in_backward:
            self._start_expected()
        self.sparse.start(in_rows)
        if new := used - self._bucket_of.keys():
            self._add_buckets(new)
        wanted = {self._bucket_of[key] for key in used}
        needed = [bucket for bucket in self._buckets if bucket in wanted]
        self._start(needed)
        for bucket in self._started:
            bucket.finish(used)
        self.sparse.finish(set(in_rows), also_dense=used)

        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
        if in_backward:
            self._expected, self.sparse.expected = needed, in_rows
        if not only_changed:
            self._stepped.clear()
        self._started, self._arrivals = [], {}
        self._in_backward, self._averaged = False, True
        self._others_are_in_step = in_steps > 0 and not in_step
        if self._others_are_in_step:
            self._note()

    def _count(self, parameter: nn.Parameter, only_changed: bool) -> int:
        if (gradient := parameter.grad) is None:
            return 0
        is_new = not (only_changed and self._is_as_noted(parameter))
        return is_new * _NEW + (_SPARSE if has_rows(gradient) else _DENSE)

    def _start_expected(self) -> None:
        self._start(self._expected)
        self.sparse.start(self.sparse.expected)

    def _start_full_buckets(self) -> None:
        for bucket in self._expected[len(self._started) :]:
            # A host's collectives need one order, and workers may reach their models in any.
            out_of_turn = bucket.reduces_on_host and not self._job.passes.comes_first(self)
            if bucket.awaited > 0 or out_of_turn:
                return
            self._start([bucket])

    def _start(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            if not bucket.under_way:
                # Oldest first, since the update needs them all.
                bucket.start(priority=-len(self._started))
                self._started.append(bucket)

    def _add_buckets(self, new: set[int]) -> None:
        """Collective. They follow the order in which the workers' passes yielded the gradients."""
        members, keys = self._job.members, [key for key in reversed(self._named) if key in new]
        name = f"{self._name}, new buckets"
        arrivals = [self._arrivals.get(key, len(self._named)) for key in keys]
        *turns, balancing = members.reduce(name, [*arrivals, self._job.balances])
        self._job.balances = balancing > 0  # one worker may have looked at the data alone
        ordered = [self._named[keys[i]] for i in sorted(range(len(keys)), key=turns.__getitem__)]
        for each in ordered:
            require_trainable(*each)
        # One worker may have a CPU where another has a GPU.
        devices = list(dict.fromkeys(parameter.device for _, parameter in ordered))
        members.require_alike(name, [_describe(n, p, devices.index(p.device)) for n, p in ordered])
        for parameters in _split(ordered):
            self._add_bucket(parameters, [self._job.names.take(name) for name, _ in parameters])

    def _add_bucket(self, parameters: list[Named], keys: Sequence[str]) -> None:
        self._buckets.append(Bucket(self._job, parameters, keys))
        self._bucket_of |= {id(parameter): self._buckets[-1] for _, parameter in parameters}

    def _drop_outdated_buckets(self) -> None:
        if any(bucket.is_outdated() for bucket in self._buckets):
            self._buckets, self._bucket_of, self._expected = [], {}, []

    def _note(self) -> None:
        self._noted = {
            id(each): (weakref.ref(each.grad), write_mark(each.grad))
            for each in self._parameters
            if each.grad is not None
        }

    def _is_as_noted(self, parameter: nn.Parameter) -> bool:
        own, noted = parameter.grad, self._noted.get(id(parameter))
        if own is None or noted is None:
            return own is None and noted is None
        return noted[0]() is own and noted[1] == write_mark(own)


def _describe(name: str, parameter: nn.Parameter, device: int) -> str:
    order = Layout(parameter).order
    return f"'{name}' of {parameter.dtype} on its device {device} with axes in order {order}"


def _split(parameters: list[Named]) -> Iterator[list[Named]]:
    """Into buckets of one type and device each, in the order in which they become full."""
    total = sum(parameter.nbytes for _, parameter in parameters)
    limit = min(max(total // _BUCKETS, _LEAST_BUCKET_BYTES), _MOST_BUCKET_BYTES)
    filling: dict[object, tuple[list[Named], int]] = {}
    for name, parameter in parameters:
        kind = parameter.dtype, parameter.device
        members, size = filling.pop(kind, ([], 0))
        members.append((name, parameter))
        if size + parameter.nbytes >= limit:
            yield members
        else:
            filling[kind] = members, size + parameter.nbytes
    yield from (members for members, _ in filling.values())
