"""Passes over a loader that are in no checkpoint, such as those of validation."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline._native import Balancer
from paceline.kvstore import KVStore, UsageError
from paceline.torch._data.balanced_passes import START, BalancedPasses, Batches
from paceline.torch._data.feed import Feed, needs_padding
from paceline.torch._data.order import Order
from paceline.torch._data.shares import Position, Shares, even_terms
from paceline.torch._data.weight import GradientWeight
from paceline.torch._job import Job
from paceline.torch._random_state import derive_seed

_numbers = itertools.count()


class PlainPasses:
    """The workers present divide the data. None waits for another, so one may pass alone.

    A worker that has no share of the last batch skips it, unless the pass trains.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._balancing = BalancedPasses(feed, feed.balance) if feed.balance else None
        self._number = next(_numbers)
        self._epoch: int | None = None  # of the tracked loop
        self._passes = 0  # in that epoch
        self._has_warned = False

    def run(self, loader: DataLoader[Any], store: KVStore, may_balance: bool) -> Iterator[Any]:
        feed, job = self._feed, Job.find(store)
        members, place = store.members, store.place % store.members  # a joiner has none yet
        order, seed = self._draw(store, job)
        if feed.source.used_of(len(order), members) == 0:
            return
        models = job.models.values() if job else ()
        trains = torch.is_grad_enabled() and all(model.training for model in models)
        pads = False
        if job is not None and trains:
            job.has_plain_pass, pads = True, needs_padding(job, members)
        balancing = self._balancing if may_balance and torch.is_grad_enabled() else None
        weight = GradientWeight(job) if job and not store.is_async else None
        steps_before = job.progress.steps if job else 0
        try:
            with feed.reader(loader, job) as reader, ExitStack() as stack:

                def read(start: Position, balancer: Balancer | None) -> Batches:
                    shares = Shares(order, start, members, pads, balancer=balancer)
                    shares.regroup(even_terms(start[0], members, place))
                    return reader.read(shares, seed, place)

                batches = balancing.run(read, store, len(order)) if balancing else read(START, None)
                for share, batch in stack.enter_context(closing(batches)):
                    if job is not None and job.progress.steps > steps_before:
                        trains = True
                        self._warn_if_untracked(job)
                    if share.samples == 0 and (store.is_async or not trains):
                        continue
                    if weight is not None and (trains or balancing):
                        weight.set(share.weight)
                    feed.index = share.number
                    yield batch
        finally:
            if weight is not None and (trains or balancing):
                weight.set(1)

    def _draw(self, store: KVStore, job: Job | None) -> tuple[Order, int]:
        """Also returns a seed for this worker's augmentation."""
        feed = self._feed
        epoch = job.loop.epoch if job and job.loop else None
        if epoch != self._epoch:
            self._epoch, self._passes = epoch, 0
        turn, self._passes = self._passes, self._passes + 1
        # Scripts often seed each worker differently, and all must draw one order.
        alone = store.num_workers == 1 and store.min_workers == 0
        common = feed.seed if alone else feed.given_seed or 0
        order = Order(feed.source, derive_seed(common, epoch, turn), epoch or turn)
        may_differ = feed.given_seed is not None or feed.source.sampler is not None
        if may_differ and not alone and job is not None and not job.members.is_outside:
            name = f"order of loader {self._number} in epoch {epoch}, pass {turn}"
            if not job.members.agree(name, [order.fingerprint()], partial=True):
                raise UsageError(
                    "the workers' DataLoaders differ in their order, so they cannot divide the "
                    "data.\n  Give `generator` and the sampler the same seed on every worker."
                )
        return order, derive_seed(feed.seed, "augmentation", epoch, turn)

    def _warn_if_untracked(self, job: Job) -> None:
        loop = job.loop
        if self._has_warned or loop is None or not loop.has_batch or not job.members.is_first:
            return
        self._has_warned = True
        job.store.warn(
            "the script also trains on a DataLoader that is not tracked, and that one starts "
            "its pass again after a resume. Join the two data sets into one."
        )
