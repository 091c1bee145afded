"""How large a batch this worker has memory for, as far as the batches so far can tell."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from paceline._native import host_memory

_MOST_GROWTH = 2  # over the largest batch that has been trained on
_LIKE_SIZE = 1.05


class Memory(NamedTuple):
    """Of one device, in bytes."""

    peak: int  # that this process has held
    held: int
    free: int  # for this worker


def measure(device: torch.device, local_workers: int) -> Memory | None:
    """None for a kind of device that does not tell."""
    if device.type == "cpu":
        peak, held, free = host_memory()
        return Memory(peak, held, free // local_workers)
    if device.type != "cuda":
        return None
    cuda = torch.cuda
    held = cuda.memory_reserved(device)
    return Memory(cuda.max_memory_reserved(device), held, cuda.mem_get_info(device)[0])


class Room:
    """Lets a batch grow only as far as half of the free memory would bear, even if all the memory
    in use grew with the square of the batch. Each larger batch is measured before the next.

    Where samples differ in size, the largest may be still to come, so only the script can know.
    """

    def __init__(self, max_batch_size: int | None, batches_held: int, local_workers: int) -> None:
        self.sizes_vary = False
        self.stated = max_batch_size
        self._batches_held = batches_held
        self._local_workers = local_workers
        self._sample_bytes: float | None = None
        self._largest = 0  # batch that has been trained on
        self._in_step = 0  # the largest of this step
        self._seen = 0, False
        self._peaks: dict[torch.device, int] = {}  # a script may reset PyTorch's

    @property
    def awaits_limit(self) -> bool:
        return self.sizes_vary and self.stated is None

    def add_batch(self, batch: object, samples: int) -> None:
        size = _bytes_of(batch) / samples
        first = self._sample_bytes = self._sample_bytes or size
        self.sizes_vary |= size == 0 or max(size, first) > _LIKE_SIZE * min(size, first)
        self._in_step = max(self._in_step, samples)

    def end_step(self) -> bool:
        """Returns whether `most` may have changed."""
        before, self._seen = self._seen, (max(self._largest, self._in_step), self.sizes_vary)
        self._largest, self._in_step = self._seen[0], 0
        return self._seen != before

    def most(self, equal_share: int, devices: Iterable[torch.device]) -> int:
        """`devices` are those of the models."""
        most = equal_share
        if self._largest > 0 and not self.awaits_limit:
            most = max(most, self._largest, int(self._largest * self._growth(set(devices))))
        return most if self.stated is None else min(most, self.stated)

    def _growth(self, devices: set[torch.device]) -> float:
        growth = float(_MOST_GROWTH)
        for device in devices:
            if (memory := measure(device, self._local_workers)) is not None:
                peak = self._peaks[device] = max(self._peaks.get(device, 1), memory.peak)
                growth = min(growth, math.sqrt((memory.held + memory.free / 2) / peak))
            elif self.stated is None:
                return 1
        # The batches that are read ahead, each with its samples or its pinned copy beside it.
        ahead = 2 * self._batches_held * self._largest * (self._sample_bytes or 0)
        free = host_memory()[2] / self._local_workers
        return min(growth, 1 + free / 2 / max(ahead, 1))


def _bytes_of(batch: object) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.numel() * batch.element_size()
    if isinstance(batch, np.ndarray):
        return batch.nbytes
    if isinstance(batch, str | bytes):
        return len(batch)
    if isinstance(batch, Mapping):
        return sum(map(_bytes_of, batch.values()))
    return sum(map(_bytes_of, batch)) if isinstance(batch, list | tuple) else 0
