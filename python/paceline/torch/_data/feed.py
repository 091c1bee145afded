"""What the passes over one loader have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline.torch._data.balance import Balance
from paceline.torch._data.order import Source
from paceline.torch._data.reader import Reader
from paceline.torch._job import Job

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class Feed:
    def __init__(
        self,
        source: Source,
        generator: torch.Generator | None,
        balance: Balance | None,
        announce: Callable[[Any], None] | None,
    ) -> None:
        self.source = source
        self.balance = balance
        self.index = 0  # of the latest batch in its epoch
        given = [each for each in (generator, *source.generators) if each is not None]
        self.given_seed = given[0].initial_seed() if given else None
        self._announce = announce
        self._idle: Reader | None = None

    @property
    def seed(self) -> int:
        """This worker's own."""
        return torch.initial_seed() if self.given_seed is None else self.given_seed

    def length(self, workers: int, is_async: bool) -> int:
        """The batches of an epoch, for each of that many workers."""
        used = self.source.used_of(self.source.count(), 1 if is_async else workers)
        return -(-used // (self.source.batch_size * workers))

    @contextmanager
    def reader(self, loader: DataLoader[Any], job: Job | None) -> Iterator[Reader]:
        """Passes that overlap have one each."""
        shielded = job is not None and job.loop is not None and job.loop.stops_in_order
        reader = self._idle or Reader(loader, shielded, self.balance is not None, self._announce)
        self._idle = None
        try:
            yield reader
        finally:
            self._idle = reader if loader.persistent_workers else None


def needs_padding(job: Job, workers: int) -> bool:
    """Whether batches meant for so many workers could leave batch norm with a single sample."""
    modules = (each for model in job.models.values() for each in model.modules())
    is_divided = workers > 1 or job.members.are_several
    return is_divided and any(isinstance(each, _BATCH_NORMS) for each in modules)
