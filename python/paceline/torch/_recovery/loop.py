"""A tracked script's epochs, and its passes over the loader within them."""

import threading
import weakref
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.kvstore import KVStore, UsageError
from paceline.torch._data.feed import Feed
from paceline.torch._job import Job
from paceline.torch._recovery.archive import Archive
from paceline.torch._recovery.entry import Entry
from paceline.torch._recovery.epoch_pass import EpochPass
from paceline.torch._recovery.flaws import Flaws
from paceline.torch._recovery.meetings import Meetings
from paceline.torch._recovery.signals import stop_at_signals
from paceline.torch._recovery.tracked import Tracked


@dataclass
class _Epoch:
    """One whose body the script has begun."""

    next_batch: int  # sync: the number of the one after its latest pass
    thread: int
    awaits_pass: bool = True
    had_no_batch: bool = False  # its latest pass began at its end
    has_all_batches: bool = False
    batches: weakref.ref[Generator[Any, None, None]] | None = None  # of its latest pass


class Loop:
    """An epoch is the script's code before its batches, the batches, and its code after them.

    A worker that goes on within the batches runs the code before them again. So its state is
    restored before that code, and once more after it.
    """

    _loader: DataLoader[Any]

    @staticmethod
    def of(job: Job) -> "Loop":
        job.loop = job.loop or Loop(job)
        return job.loop

    @staticmethod
    def has_started(store: KVStore) -> bool:
        job = Job.find(store)
        return job is not None and job.loop is not None and job.loop.epoch is not None

    def __init__(self, job: Job) -> None:
        self.store = store = job.store
        self.stops_in_order = store.num_servers > 0 and (store.checkpoints or store.min_workers > 0)
        self.has_passed = False  # over the loader, in any epoch
        self.has_ended = False  # all workers have finished their epochs together
        self._job = job
        self._tracked = Tracked(job)
        self._meetings = Meetings(job, self._tracked)
        self._flaws = Flaws(job, self._tracked)
        self._feed: Feed | None = None
        self._first_step: int | None = None  # of this worker; None: the loop has not started
        self._entry: Entry | None = None  # until it can no longer be needed
        self._epoch: _Epoch | None = None

    @property
    def epoch(self) -> int | None:
        return None if self._first_step is None else self._meetings.bookmark.epoch

    @property
    def has_batch(self) -> bool:
        return self._meetings.running is not None

    @property
    def restores_later(self) -> bool:
        """Whether it would undo what a script that is resumed or joins does to its state now."""
        return self._first_step is None or (self._entry is not None and not self.has_passed)

    @property
    def has_stopped(self) -> bool:
        return self._meetings.has_stopped

    def add(self, name: str, thing: object) -> None:
        self._require_unstarted()
        self._tracked.add(name, thing)

    def set_loader(self, loader: DataLoader[Any], feed: Feed) -> None:
        self._require_unstarted()
        if self._feed is not None:
            raise UsageError(
                "another DataLoader is tracked already, and an epoch is a pass over one.\n  Leave "
                "a validation loader untracked, and join the data sets that you train on into one."
            )
        self._loader, self._feed = loader, feed

    def epochs(self, count: int) -> Iterator[int]:
        meetings = self._meetings
        signals = stop_at_signals(self.store, meetings.signalled)
        with signals if self.stops_in_order else nullcontext():
            self.has_ended = False
            if self._first_step is None:
                self._start()
            elif self._epoch is not None:  # the script has left an earlier loop
                self._end_epoch(self._epoch, is_last=False)
            elif self._entry is not None and meetings.bookmark.epoch <= count:
                self._entry.restore(before_epoch=True)
            if meetings.bookmark.order is None and meetings.bookmark.epoch <= count:
                self._entry = None
            while (number := meetings.bookmark.epoch) < count and not meetings.is_over:
                self._tracked.start_epoch()
                self._job.progress.start_epoch(number)
                meetings.timing.start_epoch()
                epoch = self._epoch = _Epoch(meetings.bookmark.position[0], threading.get_ident())
                try:
                    yield number
                finally:
                    epoch.awaits_pass = False
                self._end_epoch(epoch, is_last=number + 1 == count)
            self.has_ended = not meetings.is_over

    def start_pass(self) -> Iterator[Any] | None:
        """None, unless a pass over the loader that begins now is that of the epoch."""
        epoch = self._epoch
        if epoch is None or not epoch.awaits_pass or not torch.is_grad_enabled():
            return None
        # One with no batch may have been a look at the first, or the epoch's own.
        if epoch.had_no_batch and not all(each.training for each in self._job.models.values()):
            return None
        batches = self._run_pass(epoch)
        epoch.batches = weakref.ref(batches)
        return batches

    def _start(self) -> None:
        assert self._feed is not None
        self._tracked.start()
        if self.store.checkpoints or self.store.min_workers > 0:
            for state in (self._tracked.weights(), self._tracked.shared()):
                Archive(state)  # refuses now what it could not save later
        self._entry = self._meetings.enter(self._feed)
        self._first_step = self._job.progress.steps

    def _run_pass(self, epoch: _Epoch) -> Generator[Any, None, None]:
        meetings, progress, leases = self._meetings, self._job.progress, self._job.leases
        assert self._feed is not None
        if threading.get_ident() != epoch.thread:
            raise UsageError(
                "the tracked DataLoader must be read by the thread that trains, since the workers "
                "meet there between steps.\n  To load ahead, use num_workers."
            )
        if self._entry is not None:
            self._entry.restore(before_epoch=False)
        meetings.running = current = EpochPass(meetings, self._feed, self._before_step)
        progress.forget_loaded()
        start, steps = meetings.bookmark, progress.steps
        epoch.awaits_pass, epoch.had_no_batch, self.has_passed = False, current.is_done, True
        try:
            with self._feed.reader(self._loader, self._job) as reader:
                yield from current.run(reader)
        finally:
            meetings.running = None
            meetings.timing.end_batches()
            epoch.next_batch, epoch.has_all_batches = current.next_batch, current.is_done
            # A look at a batch, or a pass for statistics, does not use the epoch up.
            used_leases = leases and current.is_done and not epoch.had_no_batch
            if progress.steps == steps and not used_leases:
                epoch.awaits_pass = True
                progress.forget_batches()
                if not leases:
                    meetings.bookmark = start

    def _before_step(self, step: int) -> None:
        assert self._first_step is not None
        if step > self._first_step:
            self._entry = None
            self._flaws.look(step - self._first_step)

    def _end_epoch(self, epoch: _Epoch, is_last: bool) -> None:
        meetings, progress = self._meetings, self._job.progress
        if epoch.batches is not None and (batches := epoch.batches()) is not None:
            batches.close()
        if self._job.leases and not (epoch.has_all_batches or meetings.is_over):
            raise UsageError(
                "workers that go at their own pace finish an epoch together, so one cannot skip "
                "its other batches.\n  Iterate over the whole loader, or break out of both loops."
            )
        self._epoch = self._entry = None
        self._tracked.pace.made.clear()
        if progress.epoch == meetings.bookmark.epoch:
            progress.end_epoch(0, {})
        if not meetings.is_over:
            self._job.settle()
        meetings.timing.end_epoch()
        meetings.meet(defers_joiners=is_last, next_epoch_at=epoch.next_batch)

    def _require_unstarted(self) -> None:
        if self._first_step is not None:
            raise UsageError(
                "track() comes too late: loader.epochs() has restored the state already.\n"
                "  Track everything before that loop."
            )
