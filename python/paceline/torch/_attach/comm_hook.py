"""The communication hook by which one DistributedDataParallel's buckets go to the servers."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from paceline.torch._attach import _private
from paceline.torch._attach._private import GradBucket
from paceline.torch._attach.bucket_pool import BucketPool, Loan
from paceline.torch._attach.sealed_group import sealed_for
from paceline.torch._attach.sparse_buckets import SparseBuckets
from paceline.torch._backward import untraced
from paceline.torch._private import at_end_of_pass, is_within_join
from paceline.torch._scalers import a_scaler_is_in_use
from paceline.torch._streams import is_capturing

# Copying out fewer bytes than this is not worth waking a thread.
_BYTES_WORTH_A_THREAD = 8 << 20


@dataclass(frozen=True)
class _Sent:
    loan: Loan
    out: torch.Tensor
    future: Future[torch.Tensor]

    def receive(self) -> None:
        """DDP cannot take an error from a future, so the caller gets it."""
        try:
            self.loan.mean.wait()
        finally:
            self.future.set_result(self.out)


@functools.cache
def _waiter() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "paceline")


class CommHook:
    """Until it is given a pool, and where that has no key, it does what DDP does without a hook.

    The backward pass itself waits for the store, at its end, just before DDP asks for the futures.
    There signals are handled, and the wait is entered in the accounts.
    """

    def __init__(self, ddp: DistributedDataParallel, on_pass: Callable[[], None]) -> None:
        self.pool: BucketPool | None = None
        self.shadows = False  # this rank is out of inputs, under Join
        self.delegate: Callable[[GradBucket], Future[torch.Tensor]] | None = None
        self._ddp: Any = weakref.proxy(ddp)
        self._on_pass = on_pass
        self._elements = sum(p.numel() for p in _private.reduced_parameters(ddp).values())
        self._passes = 0
        self._active_ranks = 1
        self._sends = False  # in this pass
        self._loss_is_scaled = False
        self._sent: list[_Sent] = []
        self._sparse = SparseBuckets()
        self._seen: set[int] = set()  # the ids of a static graph's buckets' first parameters
        _private.register_hook(ddp, self._reduce)

    @untraced
    def _reduce(self, _: Any, bucket: GradBucket) -> Future[torch.Tensor]:
        if bucket.index() == 0 and self._opens_pass(bucket):
            self._begin_pass()
        if self.delegate is not None:
            return self.delegate(bucket)
        values = bucket.buffer()
        # After backward(create_graph=True) the bucket has a graph, which the gradients must keep.
        pool = self.pool if self._sends and not values.requires_grad else None
        if pool is not None and values.is_sparse:
            future = self._sparse.add(values)
        elif pool is not None and (loan := pool.borrow(values, self._elements)) is not None:
            future = self._send(loan, bucket)
        else:
            future = self._all_reduce(values)
        if (self._sent or self._sparse) and bucket.is_last():
            if self._sparse:
                assert self.pool is not None
                self._sparse.start(self.pool.store, self._active_ranks)
            if self.shadows:
                self._receive()
            else:
                at_end_of_pass(self._receive)
        return future

    def _opens_pass(self, bucket: GradBucket) -> bool:
        """In the first pass of a static graph, every bucket has the index 0."""
        if self._passes > 1 or not self._ddp.static_graph:
            return True
        first = id(bucket.parameters()[0])
        opens = not self._seen or first in self._seen
        self._seen.add(first)
        return opens

    def _begin_pass(self) -> None:
        ddp = self._ddp
        self._on_pass()
        self._passes += 1
        self._sent, self._sparse = [], SparseBuckets()  # of a pass that has raised
        if self.delegate is not None:
            return
        # DDP's first buckets are not the ones that it keeps, and are not worth keys.
        settled = self._passes > (2 if ddp.static_graph else 1)
        self._sends = settled and not is_capturing() and ddp.process_group is dist.group.WORLD
        self._active_ranks = ddp.process_group.size()
        if _private.divides_by_active_ranks(ddp):
            # DDP has this number too, but does not tell a hook.
            self._active_ranks = self._count_ranks(not self.shadows)
        if self._passes == 1 and is_within_join(ddp):
            # A rank with no inputs at all never scales a loss.
            self._loss_is_scaled = self._count_ranks(a_scaler_is_in_use()) > 0
        self._loss_is_scaled |= a_scaler_is_in_use()

    def _count_ranks(self, this_one: bool) -> int:
        count = torch.full((1,), int(this_one), dtype=torch.int32, device=self._ddp.device)
        dist.all_reduce(count, group=self._ddp.process_group)
        return int(count)

    def _all_reduce(self, values: torch.Tensor) -> Future[torch.Tensor]:
        values.mul_(1 / self._active_ranks)
        # DDP's buckets have no graph, except after backward(create_graph=True).
        if not values.requires_grad and (sealed := sealed_for(self._ddp.process_group)):
            if values.is_sparse:
                values = sealed.all_reduce_rows(values)
            else:
                sealed.all_reduce(values)
            summed: Future[torch.Tensor] = Future()
            summed.set_result(values)
            return summed
        work = dist.all_reduce(values, group=self._ddp.process_group, async_op=True)
        reduced: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
        return reduced

    def _send(self, loan: Loan, bucket: GradBucket) -> Future[torch.Tensor]:
        # DDP copies the gradients out of whichever tensor it gets back.
        values = bucket.buffer()
        out = values if loan.memory is None else loan.memory
        loan.mean.start(
            values,
            out,
            priority=-bucket.index(),
            factor=self._ddp.process_group.size() / self._active_ranks,
            loss_is_scaled=self._loss_is_scaled,
        )
        future: Future[torch.Tensor] = Future()
        self._sent.append(_Sent(loan, out, future))
        return future

    @untraced
    def _receive(self) -> None:
        sent, self._sent = self._sent, []
        self._sparse.receive()
        if not sent:
            return
        *earlier, last = sent
        for each in earlier:
            each.receive()
        copied = sum(each.out.nbytes for each in earlier if each.out.is_cpu)
        if self.shadows or copied < _BYTES_WORTH_A_THREAD or last.loan.mean.is_done():
            self._end_pass(sent, last.receive)
        else:
            # DDP copies the earlier buckets out while the last one travels.
            received = _waiter().submit(last.receive)
            at_end_of_pass(functools.partial(self._end_pass, sent, received.result))

    @untraced
    def _end_pass(self, sent: list[_Sent], receive_last: Callable[[], None]) -> None:
        assert self.pool is not None
        receive_last()
        for each in sent:
            self.pool.give_back(each.loan)
