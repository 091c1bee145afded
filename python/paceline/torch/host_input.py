"""Times a script's DataLoaders, so that the verdict can tell waits for input from computing."""

import functools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.kvstore import KVStore
from paceline.torch._private import LoaderIterator
from paceline.torch._streams import record_timing_event


class InputWatch:
    """Sees only the thread that made it. A loader that another thread reads holds no device up."""

    def __init__(self, store: KVStore) -> None:
        self.device = torch.device("cpu")  # that computes on the batches
        self.last_batch = 0  # its samples
        self._store = store
        self._owner = (os.getpid(), threading.get_ident())
        self._samples = 0
        self._loading = False  # a data set may read a loader of its own

    def take_samples(self) -> int:
        """Those of the batches that were loaded since the last call."""
        samples, self._samples = self._samples, 0
        return samples

    def hold_back(self) -> Callable[[], None]:
        """The batch that this thread has just loaded counts only once the result is called."""
        if self._loading or self._owner != (os.getpid(), threading.get_ident()):
            return lambda: None
        samples = self.last_batch
        self._samples -= samples

        def count() -> None:
            self.last_batch = samples
            self._samples += samples

        return count

    def load(self, call: Callable[[], Any]) -> Any:
        if self._loading or self._owner != (os.getpid(), threading.get_ident()):
            return call()
        began, queued = time.monotonic(), record_timing_event(self.device)
        self._loading = True
        try:
            loaded = call()
        finally:
            self._loading = False
        if queued is None:
            self._store.add_wait("input", began)
        elif (idle := _idle_since(queued, self.device)) > 0:
            self._store.add_wait("input", max(began, time.monotonic() - idle))
        self.last_batch = size_of_batch(loaded)
        self._samples += self.last_batch
        return loaded


_watches: list[InputWatch] = []  # the last is in force


def watch_input(store: KVStore) -> InputWatch:
    """From now until the store closes. It covers loaders that exist already."""
    _wrap_loaders()
    watch = InputWatch(store)
    _watches.append(watch)
    store.before_close(lambda: _watches.remove(watch))
    return watch


def hold_back_batch() -> Callable[[], None]:
    return _watches[-1].hold_back() if _watches else lambda: None


@functools.cache
def _wrap_loaders() -> None:
    # DataLoader has no hooks. Making an iterator counts too, since it starts the processes.
    _wrap(DataLoader, "__iter__")
    _wrap(LoaderIterator, "__next__")


def _wrap(owner: type, name: str) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def timed(self: object) -> Any:
        return _watches[-1].load(lambda: method(self)) if _watches else method(self)

    setattr(owner, name, timed)


def _idle_since(queued: Any, device: torch.device) -> float:
    """A GPU runs behind the script, so it waits for a batch only once it has run out of work."""
    if not queued.query():
        return 0.0
    now = record_timing_event(device)
    now.synchronize()
    return float(queued.elapsed_time(now)) / 1000


def size_of_batch(batch: object) -> int:
    """The length of its first tensor; zero if it has none."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() > 0 else 0
    if isinstance(batch, list | tuple):
        return next(filter(None, map(size_of_batch, batch)), 0)
    return size_of_batch(list(batch.values())) if isinstance(batch, Mapping) else 0
