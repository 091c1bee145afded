"""The three ways in which a worker comes by its state: anew, from a checkpoint, or from others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.kvstore import CannotResume, UsageError
from paceline.torch._data.feed import Feed
from paceline.torch._job import Job
from paceline.torch._recovery import checkpoints, handover
from paceline.torch._recovery.archive import unpack
from paceline.torch._recovery.bookmark import Bookmark, count_samples
from paceline.torch._recovery.models import Mismatch
from paceline.torch._recovery.tracked import Snapshot, Tracked


@dataclass
class Entry:
    """It can be restored again, which undoes what the script has done once too often."""

    job: Job
    tracked: Tracked
    bookmark: Bookmark
    snapshot: Callable[[], Snapshot]

    def restore(self, before_epoch: bool) -> None:
        repeats = before_epoch and self.bookmark.order is not None
        try:
            self.tracked.restore(self.snapshot(), "random at epoch" if repeats else "random")
        except Mismatch as mismatch:
            raise refusal(self.job, str(mismatch)) from None


def refusal(job: Job, difference: str) -> Exception:
    if job.store.joined_late:
        return UsageError(
            f"this worker differs from the job that it joins: {difference}.\n"
            "  Give it the same script and data."
        )
    return CannotResume(
        f"cannot resume, because the script differs from the checkpoint: {difference}.\n"
        "  Use the script and the data that took it, or start a new run with another --out."
    )


def begin(job: Job, tracked: Tracked, feed: Feed) -> Bookmark:
    """Collective."""
    for strategy in tracked.strategies if job.store.is_async else ():
        strategy.publish_changes()
    seed, source = job.members.from_first("seed", feed.seed), feed.source
    return Bookmark(seed, count_samples(source), source.batch_size, job.store.planned_workers)


def resume(job: Job, tracked: Tracked, feed: Feed) -> Entry:
    """Collective."""
    store, source = job.store, feed.source
    assert store.resumed is not None
    saved = Bookmark.from_json(store.resumed.program_state)
    _require_same_data(job, saved, feed)
    workers = Bookmark.workers_for(source, store)
    before, now = saved.batch_size * saved.workers, source.batch_size * workers
    if job.members.is_first and not job.leases and now != before:
        store.warn(f"since the checkpoint, the global batch has changed from {before} to {now}")
    elif job.members.is_first and not job.leases and workers > store.num_workers:
        store.warn(
            f"the global batch stays the checkpoint's {now}, so each worker's batch grows to "
            f"{-(-now // store.num_workers)}. For another global batch, change batch_size."
        )
    bookmark = saved.with_batch(source.batch_size, workers, job.leases)
    entry = Entry(job, tracked, bookmark, checkpoints.read(store))
    entry.restore(before_epoch=True)
    tracked.start_epoch()  # for a checkpoint that comes before the script's next
    return entry


def parcel_for_joiners(job: Job, tracked: Tracked, facts: dict[str, Any]) -> dict[str, Any]:
    """`facts` have the bookmark, and whatever else the loop wants to tell."""
    return {
        "snapshot": vars(tracked.for_joiners()),
        "arrangement": handover.arrangement_of(job, tracked),
        "facts": facts,
    }


def join(job: Job, tracked: Tracked, feed: Feed) -> tuple[Entry, dict[str, Any]]:
    """Collective, after the regroup at which this worker has entered. Also returns the facts."""
    data = handover.hand_over(job, handover.Attendance.take(job, is_joiner=True).first, None)
    parcel = unpack(data, to_gpu=False)
    facts, arrangement = parcel["facts"], parcel["arrangement"]
    bookmark = Bookmark.from_json(facts["bookmark"])
    _require_same_data(job, bookmark, feed)
    if (size := feed.source.batch_size) != bookmark.batch_size:
        raise refusal(job, f"batch_size is {bookmark.batch_size} there, and {size} here")
    job.keys.catch_up(arrangement["keys"])
    entry = Entry(job, tracked, bookmark, lambda: Snapshot(**unpack(data)["snapshot"]))
    entry.restore(before_epoch=True)
    handover.adopt(job, tracked, arrangement)
    return entry, facts


def _require_same_data(job: Job, saved: Bookmark, feed: Feed) -> None:
    if (samples := count_samples(feed.source)) != saved.samples:
        raise refusal(job, f"the data set has {saved.samples} samples there, and {samples} here")
