"""Balances the passes over a loader that is not tracked."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline._native import Balancer
from paceline.kvstore import KVStore, UsageError
from paceline.torch._data.balance import Balance
from paceline.torch._data.feed import Feed, needs_padding
from paceline.torch._data.shares import Position, Share
from paceline.torch._job import Job

Batches = Generator[tuple[Share, Any], None, None]
Read = Callable[[Position, Balancer | None], Batches]
START: Position = (0, 0, ())


class BalancedPasses:
    """One worker may look at the data alone, so only a step shows that all are in a pass.

    The workers therefore meet after their first step, and a pass that begins within one that
    trains has equal shares.
    """

    def __init__(self, feed: Feed, balance: Balance) -> None:
        self._feed = feed
        self._balance = balance
        self._latest: object = None  # the balanced pass
        self._is_training = False  # that one has had a step, and is not over

    def run(self, read: Read, store: KVStore, count: int) -> Batches:
        """Over an order of `count` samples."""
        job = Job.find(store)
        if job is None or not job.has_optimizer:
            with _refusing_plain_optimizers(store):
                yield from read(START, None)
        elif self._is_training:
            yield from read(START, None)
        elif (steps := self._balance.steps) is not None and steps.job is job:
            yield from self._balanced(read, job, START)
        else:
            job.balances = True  # already for the buckets, which the first step makes
            batch, before = self._feed.source.batch_size * store.members, job.progress.steps
            for share, samples in read(START, None):
                yield share, samples
                if job.progress.steps > before:
                    done = share.number + 1
                    yield from self._balanced(read, job, (done, min(done * batch, count), ()))
                    return

    def _balanced(self, read: Read, job: Job, start: Position) -> Batches:
        if job.store.min_workers > 0:
            raise UsageError(
                "under --min-workers only the tracked DataLoader can have balance=True, since a "
                "joiner knows nothing of any other.\n  Leave it out on this one."
            )
        members, before = job.members.count, job.progress.steps
        batch = self._feed.source.batch_size * members
        steps = self._balance.of(job, batch, needs_padding(job, members))
        self._latest = this_pass = object()
        try:
            for share, samples in read(start, steps.balancer):
                with steps.timing(share, samples):
                    yield share, samples
                    if self._latest is not this_pass:
                        raise UsageError(
                            "a DataLoader with balance=True makes one pass at a time, and a later "
                            "one has begun.\n  Make a second loader for the other pass."
                        )
                self._is_training = job.progress.steps > before
        finally:
            if self._latest is this_pass:
                self._is_training = False


@contextmanager
def _refusing_plain_optimizers(store: KVStore) -> Iterator[None]:
    """DDP's mean is over the workers, and not over their samples."""

    def refuse(*_: object) -> None:
        if store.members > 1 and ((job := Job.find(store)) is None or not job.has_optimizer):
            raise UsageError(
                "balance=True needs a DistributedOptimizer, which weights each worker's gradient "
                "by its samples.\n  Add optimizer = paceline.torch.DistributedOptimizer(optimizer, "
                "model) before the loop. DDP may stay."
            )

    hook = register_optimizer_step_pre_hook(refuse)
    try:
        yield
    finally:
        hook.remove()
