"""The DataLoader that knows of the job."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset

from paceline.kvstore import UsageError
from paceline.torch._data.balance import Balance
from paceline.torch._data.feed import Feed
from paceline.torch._data.order import Source
from paceline.torch._data.plain_pass import PlainPasses
from paceline.torch._job import find_store
from paceline.torch._recovery.bookmark import Bookmark
from paceline.torch._recovery.loop import Loop
from paceline.torch.embedding import LookUps, prefetch

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """Gives each worker its share of `dataset`. It takes the arguments of PyTorch's.

        loader = paceline.torch.DataLoader(data, batch_size=32, shuffle=True)
        optimizer.track(loader=loader, scheduler=scheduler)
        for epoch in loader.epochs(10):
            for inputs, labels in loader:
                ...

    `batch_size` is for one worker. A tracked loader keeps the job's global batch when workers are
    lost or join, so its batches then grow or shrink. Any other, as for validation, divides the data
    among the workers present. A sampler gives the order for the whole job, and needs no
    `set_epoch`. Iterable data sets, `batch_size=None` and `in_order=False` are refused.

    balance: in sync mode, each worker's share of the global batch follows its speed, within its
        memory. It needs a `DistributedOptimizer`, and a loss that is a mean over the batch.
    max_batch_size: with `balance`, the most samples that this worker takes at once. It may differ
        between workers. Samples that differ in size need it, or no share grows.
    prefetch_rows: a function from a batch to the argument of `prefetch`. The loader then fetches
        each batch's rows while the script works on the batch before.
    """

    def __init__(
        self,
        dataset: Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        *arguments: Any,
        balance: bool = False,
        max_batch_size: int | None = None,
        prefetch_rows: Callable[[Any], LookUps] | None = None,
        **options: Any,
    ) -> None:
        _check_arguments(dataset, batch_size, batch_sampler, options.get("in_order", True))
        _check_balance(balance, max_batch_size, batch_size, batch_sampler)
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, *arguments, **options
        )
        source = Source(
            dataset,
            sampler if batch_sampler is None else batch_sampler,
            yields_batches=batch_sampler is not None,
            shuffles=bool(shuffle),
            batch_size=batch_size or 1,
            drops_last=self.drop_last,
        )
        lead = self.num_workers * (self.prefetch_factor or 0) + (prefetch_rows is not None)
        self._feed = Feed(
            source,
            self.generator,
            Balance(lead, max_batch_size) if balance else None,
            None if prefetch_rows is None else lambda batch: prefetch(prefetch_rows(batch)),
        )
        self._plain_passes = PlainPasses(self._feed)
        self._loop: Loop | None = None

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the epochs below `count` that are not done yet. Every worker iterates over it.

        Its start restores all that is tracked, from the checkpoint or from the other workers. An
        epoch that was interrupted is yielded again, and the loader then has only its other batches.
        """
        if self._loop is None:
            raise UsageError(
                "epochs() needs a loader that is tracked.\n  Call optimizer.track(loader=loader) "
                "first, on the DistributedOptimizer."
            )
        return self._loop.epochs(count)

    @property
    def index(self) -> int:
        """Of the latest batch in its epoch. Unlike `enumerate`, it goes on after a resume."""
        return self._feed.index

    # For `DistributedOptimizer.track`.
    def attach(self, loop: Loop) -> None:
        if self._loop is not loop:
            loop.set_loader(self, self._feed)
            self._loop = loop

    def __len__(self) -> int:
        """This worker's batches in a whole epoch. It joins the job, if the script has not yet."""
        store = self._loop.store if self._loop else find_store(None)
        if self._loop is None and Loop.has_started(store):
            return self._feed.length(store.members, is_async=False)
        return self._feed.length(Bookmark.workers_for(self._feed.source, store), store.is_async)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._loop is not None and (batches := self._loop.start_pass()) is not None:
            return batches
        store = self._loop.store if self._loop else find_store(None)
        return self._plain_passes.run(self, store, self._loop is None or self._loop.epoch is None)


def _check_arguments(
    dataset: object, batch_size: object, batch_sampler: object, in_order: bool
) -> None:
    if isinstance(dataset, IterableDataset):
        raise UsageError(
            "paceline.torch.DataLoader cannot divide an IterableDataset, nor go on in the middle "
            "of one.\n  Give the data set __getitem__ and __len__, or use PyTorch's DataLoader, "
            "without --resume and --min-workers."
        )
    if batch_size is None and batch_sampler is None:
        raise UsageError(
            "paceline.torch.DataLoader cannot divide ready-made batches among the workers.\n"
            "  Give a batch_size or a batch_sampler, and a collate_fn if need be."
        )
    if not in_order:
        raise UsageError(
            "with in_order=False, no checkpoint could say which batches are done.\n  Leave it out."
        )


def _check_balance(balance: bool, most: object, batch_size: object, batch_sampler: object) -> None:
    if most is not None and not balance:
        raise UsageError("max_batch_size limits a share that grows, so it needs balance=True")
    if most is not None and (not isinstance(most, int) or not 1 <= most < 2**31):
        raise UsageError(f"max_batch_size must be a positive number of samples, not {most!r}")
    if balance and (batch_sampler is not None or batch_size == 1):
        raise UsageError(
            "balance=True moves samples between the workers' batches, so it needs a batch_size "
            "above 1, and no batch_sampler.\n  A `sampler` may still give the order."
        )
