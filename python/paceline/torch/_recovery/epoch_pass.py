"""One pass over the tracked loader, and the places in it where the workers meet."""

import bisect
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from paceline.kvstore import Terms, UsageError
from paceline.torch._data.feed import Feed, needs_padding
from paceline.torch._data.order import Order
from paceline.torch._data.reader import Reader
from paceline.torch._data.shares import Position, Share, Shares
from paceline.torch._data.weight import GradientWeight
from paceline.torch._random_state import derive_seed
from paceline.torch._recovery import entry
from paceline.torch._recovery.meetings import Meetings


class EpochPass:
    """When the script asks for a batch after a step, all that it tracks belongs to that step.

    A step may take several batches. The store counts steps, and a position counts batches.
    """

    def __init__(self, meetings: Meetings, feed: Feed, before_step: Callable[[int], None]) -> None:
        """Collective, unless the epoch has begun."""
        if meetings.job.leases and meetings.bookmark.order is None:
            meetings.job.settle()  # for what the script has loaded, frozen or thawed
        order = _draw_order(meetings, feed)
        job, store, bookmark = meetings.job, meetings.job.store, meetings.bookmark
        self._before_step = before_step
        self._meetings = meetings
        self._feed = feed
        self._store = store
        self._progress = job.progress
        self._leases = job.leases
        self._strategies = meetings.tracked.strategies
        self._bookmark = bookmark
        self._length = feed.length(bookmark.workers, store.is_async)
        pads = needs_padding(job, bookmark.workers)
        batch = feed.source.batch_size * bookmark.workers
        self._balanced = feed.balance.of(job, batch, pads) if feed.balance else None
        self._shares = Shares(
            order,
            bookmark.position,
            bookmark.workers,
            pads,
            store.lease_below if self._leases else None,
            store.checkpoint_steps,
            self._balanced.balancer if self._balanced else None,
        )
        self._weight = GradientWeight(job)
        self._stream: Iterator[tuple[Share, Any]] | None = None
        self.next_batch = bookmark.position[0]  # sync: its number
        self._steps_at_batch: int | None = None  # when the latest was handed out
        self._starts: list[
            tuple[int, int]
        ] = []  # of the steps since the regroup, and their batches
        self._end = 0  # sync: the batch at which the epoch ends, unless more is owed
        self.is_done = False
        self.regroup(replace(meetings.terms, lost=()))

    @property
    def anchor(self) -> Position:
        return self._shares.assigner.anchor

    @property
    def position(self) -> Position:
        """In async mode, as of the latest regroup."""
        assigner = self._shares.assigner
        return assigner.position if self._leases else assigner.before(self.next_batch)

    def regroup(self, terms: Terms) -> None:
        if self._is_between_steps():
            self._starts.append((self._progress.steps, self.next_batch))
        lost = tuple(
            replace(each, first_step=self._batch_of(each.first_step)) for each in terms.lost
        )
        if not self._shares.regroup(replace(terms, step=self.next_batch, lost=lost)):
            self._stream = None
        if self._balanced:
            self._balanced.after_regroup()
        self._starts = [(self._progress.steps, self.next_batch)]
        left = self._shares.assigner.steps_left
        self._end, self.is_done = self.next_batch + left, left == 0

    def run(self, reader: Reader) -> Generator[Any, None, None]:
        meetings = self._meetings
        try:
            while not self.is_done and not meetings.is_over:
                if not self._leases and self.next_batch == self._end:
                    meetings.meet(defers_joiners=True)
                elif self._is_between_steps() and not self._begin_step():
                    meetings.meet()
                elif (found := self._read(reader)) is None:
                    meetings.meet(defers_joiners=True)
                else:
                    self._hand_out(found[0])
                    with self._balanced.timing(*found) if self._balanced else nullcontext():
                        yield found[1]
        finally:
            self._stream = None
            self._weight.set(1)
            meetings.tracked.pace.end_pass(self.is_done)

    def _is_between_steps(self) -> bool:
        return self._steps_at_batch != self._progress.steps

    def _batch_of(self, step: int) -> int:
        """The first that went into that step."""
        found = bisect.bisect_right(self._starts, step, key=lambda start: start[0])
        return self._starts[max(found - 1, 0)][1]

    def _begin_step(self) -> bool:
        steps = self._progress.steps
        if self._progress.is_prompt and not any(each.overlaps for each in self._strategies):
            self._progress.flush()
        if not self._store.begin_step(steps):
            return False
        self._before_step(steps)
        if not self._leases:
            self._starts.append((steps, self.next_batch))
            self._meetings.before_sync_step(steps)
        return True

    def _read(self, reader: Reader) -> tuple[Share, Any] | None:
        """None: an async worker gets no more until the regroup."""
        if self._stream is not None:
            if (found := next(self._stream, None)) is not None:
                return found
            # A worker that holds no batch may get one that it was refused before.
            self._meetings.report_all()
        seed = derive_seed(self._bookmark.seed, "augmentation", self._bookmark.epoch)
        self._stream = reader.read(self._shares, seed, self._store.place)
        return next(self._stream, None)

    def _hand_out(self, share: Share) -> None:
        index = share.number - self._bookmark.first_batch
        self._feed.index = index // self._bookmark.workers if self._leases else index
        self.next_batch = share.number + 1
        self._steps_at_batch = self._progress.steps
        self._progress.add_batch(share.samples, share.number if self._leases else None)
        self._weight.set(share.weight)
        self._meetings.tracked.pace.before_batch(self._feed.index, self._length)
        for strategy in self._strategies:
            strategy.has_stepped = False


def _draw_order(meetings: Meetings, feed: Feed) -> Order:
    job, bookmark, source = meetings.job, meetings.bookmark, feed.source
    order = Order(source, derive_seed(bookmark.seed, bookmark.epoch), bookmark.epoch)
    fingerprint = order.fingerprint()
    rule = "A sampler's order may depend only on set_epoch(), its `generator` and the global ones"
    if bookmark.order not in (None, fingerprint):
        raise entry.refusal(job, f"epoch {bookmark.epoch} has another order here. {rule}")
    facts = [fingerprint, len(order), source.batch_size, source.drops_last, feed.balance is None]
    if bookmark.order is None and not job.members.agree("order", facts):
        raise UsageError(
            "the workers' DataLoaders differ in their length, batch_size, balance or order.\n"
            f"  Give every worker the whole data set, which the loader divides. {rule}."
        )
    sharers = 1 if job.leases else bookmark.workers
    if source.used_of(len(order), sharers) == 0:
        raise UsageError(
            f"the tracked DataLoader has no batch: its {len(order)} samples do not fill one of "
            f"{source.batch_size * sharers}.\n  Lower batch_size, or leave out drop_last."
        )
    meetings.bookmark = replace(bookmark, order=fingerprint)
    return order
