"""Reads batches through PyTorch's own DataLoader."""

import itertools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.torch._data.shares import Share
from paceline.torch._random_state import derive_seed, seed_host, seeded
from paceline.torch._recovery.signals import STOP_SIGNALS

_END = object()


class _SeededIndices:
    """A loader's process unpickles a task just before it reads that batch, and is seeded by that.

    So random augmentation depends on the batch, and not on what the process has read before. A
    wrapper around the data set could do the same, but would hide it from `get_worker_info()`.
    """

    def __init__(self, indices: list[Any], seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _after_seeding, self._arguments


def _after_seeding(indices: list[Any], seed: int) -> list[Any]:
    seed_host(seed)
    return indices


class _SeededSamples(list[Any]):
    """Indices that seed the generators as each is taken.

    So a sample's augmentation does not depend on the share that it is in.
    """

    def __init__(self, indices: list[Any], seeds: list[int]) -> None:
        super().__init__(indices)
        self._seeds = seeds

    def __reduce__(self) -> tuple[Any, ...]:
        return _SeededSamples, (self[:], self._seeds)

    def __iter__(self) -> Iterator[Any]:
        # An index that pads the share has no seed of its own.
        for index, seed in zip(self[:], itertools.cycle(self._seeds)):
            seed_host(seed)
            yield index


class _Tasks:
    """The batch sampler, whose batches are replaced while the processes live on."""

    current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.current


class Reader:
    """Its processes last as long as it does. Those that are `shielded` outlive a stop signal."""

    def __init__(self, like: DataLoader[Any], shielded: bool, seeds_samples: bool) -> None:
        self._seeds_samples = seeds_samples
        self._tasks = _Tasks()
        # Or each start would draw from the script's generator, which a resume must not.
        self._generator = torch.Generator()
        start: Any = like.worker_init_fn
        self._loader = DataLoader(
            like.dataset,
            batch_sampler=self._tasks,
            num_workers=like.num_workers,
            collate_fn=like.collate_fn,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
            worker_init_fn=partial(_start_shielded, os.getpid(), start) if shielded else start,
            multiprocessing_context=like.multiprocessing_context,
            generator=self._generator,
            prefetch_factor=like.prefetch_factor,
            persistent_workers=like.num_workers > 0,
            pin_memory_device=like.pin_memory_device,
        )

    def read(
        self, shares: Iterable[Share], seed: int, place: int
    ) -> Generator[tuple[Share, Any], None, None]:
        """It may take shares ahead. The call before must not be continued."""
        taken: deque[Share] = deque()
        has_processes = self._loader.num_workers > 0

        def task(share: Share) -> Any:
            taken.append(share)
            if self._seeds_samples:
                ranges = share.ranges or [(share.start, share.start + 1)]
                places = (at for start, stop in ranges for at in range(start, stop))
                return _SeededSamples(share.indices, [derive_seed(seed, at) for at in places])
            if not has_processes:
                return share.indices
            return _SeededIndices(share.indices, derive_seed(seed, share.start))

        self._tasks.current = map(task, shares)
        self._generator.manual_seed(derive_seed(seed, "processes", place))
        batches = iter(self._loader)
        while True:
            with seeded(seed) if self._seeds_samples and not has_processes else nullcontext():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield taken.popleft(), batch


def _start_shielded(parent: int, start: Callable[[int], None] | None, number: int) -> None:
    """A batch system signals every process, and the worker needs its batches until it has saved."""

    def obey_only_parent() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
            continue
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=obey_only_parent, daemon=True).start()
    if start is not None:
        start(number)
