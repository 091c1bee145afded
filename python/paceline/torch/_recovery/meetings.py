"""Where the workers of a tracked script regroup, take checkpoints, let joiners in and stop."""

import threading
from dataclasses import replace
from typing import Protocol

from paceline.kvstore import Error, JobStopped, Terms
from paceline.torch._data.feed import Feed
from paceline.torch._data.shares import Position
from paceline.torch._job import Job
from paceline.torch._recovery import checkpoints, entry
from paceline.torch._recovery.bookmark import Bookmark
from paceline.torch._recovery.handover import Attendance, hand_over
from paceline.torch._recovery.marks import Marks
from paceline.torch._recovery.timing import CheckpointTiming
from paceline.torch._recovery.tracked import Tracked


class RunningPass(Protocol):
    is_done: bool  # as of the latest regroup

    @property
    def anchor(self) -> Position:
        """A joiner goes on from this, under the latest terms."""

    @property
    def position(self) -> Position:
        """A checkpoint's."""

    def regroup(self, terms: Terms) -> None: ...


class Meetings:
    """Its calls are collective, and come between steps. `enter` is the first."""

    bookmark: Bookmark  # as of the latest regroup
    terms: Terms
    _marks: Marks

    def __init__(self, job: Job, tracked: Tracked) -> None:
        self.job = job
        self.tracked = tracked
        self.timing = CheckpointTiming(job.store)
        self.running: RunningPass | None = None
        self.signalled = threading.Event()
        self.has_stopped = False
        self._store = job.store

    @property
    def is_over(self) -> bool:
        """An async worker has ended its script, which ends the training of all."""
        return self.job.members.finished > 0

    def enter(self, feed: Feed) -> entry.Entry | None:
        """Restores the state, unless the run is new."""
        job, store = self.job, self._store
        job.progress.is_prompt = job.leases or store.min_workers > 0
        self._marks = Marks(job, self.tracked)
        if store.joined_late:
            return self._join(feed)
        entered = None
        if (resumed := store.resumed) is None:
            self.bookmark = entry.begin(job, self.tracked, feed)
        else:
            entered = entry.resume(job, self.tracked, feed)
            self.bookmark, self.timing.saved_step = entered.bookmark, resumed.step
            job.progress.go_on_from(resumed.step)
        if job.leases:
            store.start_leases(self.bookmark.position[0])
        self.meet()
        return entered

    def before_sync_step(self, step: int) -> None:
        """The job has let it begin, so a checkpoint here needs no regroup."""
        if self.timing.is_due_by_count(step):
            self.report_all()
            self._take_checkpoint(step, self.job.members.is_first)
        if self._marks.are_made and step > self.timing.saved_step:
            self._marks.make(step, self._here())

    def report_all(self) -> None:
        """By this worker alone."""
        self._store.wait_all()
        self.job.progress.release_batches()
        self.job.progress.flush()

    def meet(self, defers_joiners: bool = False, next_epoch_at: int | None = None) -> None:
        """To end an epoch, give the number of the batch that follows it in sync mode."""
        job, store = self.job, self._store
        self.report_all()
        terms = self._regroup(defers_joiners)
        if self.running is not None:
            self.running.regroup(terms)
            self.bookmark = replace(self.bookmark, position=self.running.anchor)
        if next_epoch_at is not None:
            batch = terms.next_lease if job.leases else next_epoch_at
            self.bookmark = self.bookmark.next_epoch(batch)
        if self.is_over:
            self._end_early()
            return
        if store.is_async:
            job.synchronize()
        attendance = Attendance.take(job, False, self.timing.seconds_after_batches())
        ends_batches = self.running is not None and self.running.is_done
        saves, stops = self.timing.decide(
            terms, ends_batches, next_epoch_at is not None, attendance.seconds
        )
        if attendance.has_joiners:
            self._brief_joiners(attendance.first, saves, stops)
        if ends_batches or attendance.has_joiners or (saves and job.leases):
            job.settle()
        if saves:
            self._take_checkpoint(terms.step, store.place == attendance.first)
        if stops:
            self._stop()

    def _regroup(self, defers_joiners: bool = False) -> Terms:
        try:
            self.terms = self._store.regroup(self.job.progress.steps, defers_joiners=defers_joiners)
        except Error as error:
            if self.signalled.is_set():  # and the job goes on without this worker
                raise JobStopped(str(error)) from None
            raise
        self.job.members.note(self.terms)
        return self.terms

    def _brief_joiners(self, first: int, saves: bool, stops: bool) -> None:
        facts = {
            "bookmark": self.bookmark.to_json(),
            "checkpoint": self._here().to_json() if saves else None,
            "saved step": self.timing.saved_step,
            "stops": stops,
        }
        hand_over(self.job, first, lambda: entry.parcel_for_joiners(self.job, self.tracked, facts))
        for replica in self.tracked.replicas:
            replica.welcome_joiners()

    def _join(self, feed: Feed) -> entry.Entry:
        step = self._regroup().step
        self.job.progress.go_on_from(step)
        entered, facts = entry.join(self.job, self.tracked, feed)
        self.bookmark, self.timing.saved_step = entered.bookmark, facts["saved step"]
        for replica in self.tracked.replicas:
            replica.welcome_joiners()
        self.job.settle()
        if facts["checkpoint"] is not None:
            self._store.checkpoint(step, facts["checkpoint"])
            self.timing.saved_step = step
        if facts["stops"]:
            self._stop()
        return entered

    def _here(self) -> Bookmark:
        if self.running is None:
            return self.bookmark
        return replace(self.bookmark, position=self.running.position)

    def _take_checkpoint(self, step: int, is_first: bool) -> None:
        checkpoints.take(self.job, self.tracked, step, self._here(), is_first)
        self.timing.saved_step = step

    def _end_early(self) -> None:
        if not self.job.leases:
            raise Error(
                "another worker has ended its script, and this one goes on training.\n  Leave the "
                "loop on all workers alike. For early stopping, first agree on the metric with "
                "store.all_reduce."
            )
        if self.job.members.is_first:
            self._store.warn("a worker has ended its script, so the others end their epochs too")
        if self.terms.stop:
            self._stop()

    def _stop(self) -> None:
        self.has_stopped = True
        with self._store:  # closing it raises JobStopped
            pass
