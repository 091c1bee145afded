"""Shares that follow the workers' speeds. The store's Balancer agrees on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from paceline._native import Balancer
from paceline.kvstore import KVStore, UsageError, native_of
from paceline.torch._data.room import Room
from paceline.torch._data.shares import Share
from paceline.torch._job import Job

_STEPS_BETWEEN_LOOKS = 64  # at the memory, while the batches do not grow


class Balance:
    """One loader's, over all its passes. It reads `lead` batches ahead."""

    def __init__(self, lead: int, max_batch_size: int | None) -> None:
        self._lead = lead
        self._max_batch_size = max_batch_size
        self.steps: BalancedSteps | None = None  # from the first pass that trains

    def of(self, job: Job, batch: int, has_batch_norm: bool) -> "BalancedSteps":
        """For global batches of `batch` samples."""
        if self.steps is None or self.steps.job is not job:
            if job.store.is_async:
                raise UsageError(
                    "balance=True is for sync mode: in async mode each worker takes batches at its "
                    "own pace already.\n  Leave it out."
                )
            if job.local_steps is not None:
                raise UsageError(
                    "balance=True cannot be used with local steps.\n  Leave it out. With "
                    "--min-workers, each worker takes batches at its own pace."
                )
            room = Room(self._max_batch_size, self._lead + 1, job.store.num_local_workers)
            self.steps = BalancedSteps(job, self._lead, 2 if has_batch_norm else 1, room)
        job.balances = True
        self.steps.begin_pass(batch)
        return self.steps


class BalancedSteps:
    """Times a script's steps, and keeps its share within its memory."""

    def __init__(self, job: Job, lead: int, least: int, room: Room) -> None:
        self.job = job
        self.balancer = Balancer(native_of(job.store), lead, least, partial(_start_sum, job.store))
        self._room = room
        self._batch = 0
        self._steps = 0
        self._first: int | None = None  # of this step's batches
        self._has_warned = False

    def begin_pass(self, batch: int) -> None:
        self._batch = batch
        self.after_regroup()

    def after_regroup(self) -> None:
        self._steps, self._first = self.job.progress.steps, None
        self._set_most()
        self.balancer.restart_clock()

    @contextmanager
    def timing(self, share: Share, batch: object) -> Iterator[None]:
        """Around the script's work on a batch. Only a step is sure to be taken by all workers."""
        self._first = share.number if self._first is None else self._first
        self._room.add_batch(batch, len(share.indices))
        if share.samples > (self._room.stated or share.samples):
            self._warn(
                f"worker {self.job.store.rank} takes {share.samples} samples, above its "
                f"max_batch_size, because the workers present must share {self._batch}."
            )
        yield
        steps = self.job.progress.steps
        if steps == self._steps or self._first is None:
            return
        if self._room.end_step() or steps % _STEPS_BETWEEN_LOOKS == 0:
            self._set_most()
        self.balancer.end_step(steps - 1, self._first, share.number)
        self._steps, self._first = steps, None

    def _set_most(self) -> None:
        job = self.job
        devices = (each.device for model in job.models.values() for each in model.parameters())
        self.balancer.set_most(self._room.most(-(-self._batch // job.members.count), devices))
        if self._room.awaits_limit and job.members.is_first:
            self._warn(
                "balance=True lets no share grow, because the samples differ in size, or are no "
                "tensors, so a larger batch may not fit in memory. Pass max_batch_size= with the "
                "number of the largest samples that fit."
            )

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.job.store.warn(text)


def _start_sum(store: KVStore, own: list[float]) -> Callable[[], list[float]]:
    values = np.array(own, np.float64)
    ticket = store.all_reduce("the workers' times", values)

    def result() -> list[float]:
        ticket.wait()
        return list(values.tolist())

    return result
