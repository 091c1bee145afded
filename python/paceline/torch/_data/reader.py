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
from paceline.torch.host_input import hold_back_batch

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
    """Its processes last as long as it does. Those that are `shielded` outlive a stop signal.

    `announce` gets each batch before the one ahead of it is yielded.
    """

    def __init__(
        self,
        like: DataLoader[Any],
        shielded: bool,
        seeds_samples: bool,
        announce: Callable[[Any], None] | None = None,
    ) -> None:
        self._announce = announce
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
        batches = self._read(shares, seed, place)
        return batches if self._announce is None else _one_ahead(batches, self._announce)

    def _read(
        self, shares: Iterable[Share], seed: int, place: int
    ) -> Generator[tuple[Share, Any], None, None]:
        taken: deque[Share] = deque()
        has_processes = self._loader.num_workers > 0

        def task(share: Share) -> Any:
            taken.append(share)
            if self._seeds_samples:
                ranges = share.ranges or [(share.start, share.start + 1)]
                places = (at for start, stop in ranges for at in range(start, stop))
                return _SeededSamples(share.indices, [derive_seed(seed, at) for at in places])
            if not has_processes:
                if self._announce is not None:
                    seed_host(derive_seed(seed, share.start))
                return share.indices
            return _SeededIndices(share.indices, derive_seed(seed, share.start))

        self._tasks.current = map(task, shares)
        self._generator.manual_seed(derive_seed(seed, "processes", place))
        batches = iter(self._loader)
        # A batch that is read ahead is read again after a resume, so it must leave no trace.
        is_seeded = self._seeds_samples or self._announce is not None
        while True:
            with seeded(seed) if is_seeded and not has_processes else nullcontext():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield taken.popleft(), batch


def _one_ahead(
    batches: Iterator[tuple[Share, Any]], announce: Callable[[Any], None]
) -> Generator[tuple[Share, Any], None, None]:
    held: deque[tuple[tuple[Share, Any], Callable[[], None]]] = deque()

    def hand_out() -> tuple[Share, Any]:
        found, count_samples = held.popleft()
        count_samples()
        return found

    for found in batches:
        held.append((found, hold_back_batch()))
        announce(found[1])
        if len(held) > 1:
            yield hand_out()
    if held:
        yield hand_out()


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
