"""Finds out whether all ranks have stopped training at the same step.

A script may evaluate or save on one rank alone, so none may simply wait for the others. They agree
through the store of their process group, where each also posts how far it has come.
"""

import os
import time
from enum import Enum

import torch.distributed as dist

from paceline._torch_ranks import Ranks
from paceline.kvstore import KVStore

_GONE = 2**62  # as a step
_ASKS = 2**32  # added to the count of arrivals
# A rank that is behind may be waiting for a round, and will then come on.
_SECONDS_WHEN_BEHIND = 120


class Outcome(Enum):
    TOGETHER = "together"
    NONE_ASKS = "none asks"
    OTHERS_TRAIN = "others train"
    TIMED_OUT = "timed out"


class Pauses:
    """All ranks make it before a collective call, and count the same steps."""

    @staticmethod
    def among(store: KVStore) -> "Pauses | None":
        has_group = dist.is_available() and dist.is_initialized()
        is_same = has_group and dist.get_world_size() == store.num_workers > 1
        return Pauses(store.num_workers) if is_same and store.min_workers == 0 else None

    def __init__(self, ranks: int) -> None:
        # It outlives the process group, and rank 0 serves it until its exit.
        store = Ranks(dist.get_rank(), ranks, has_group=True).open_store()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        self._board = dist.PrefixStore(f"paceline/{attempt}/pauses", store)
        self._places = [f"step of {rank}" for rank in range(ranks)]
        self._own_place = self._places[dist.get_rank()]
        self._is_broken = False  # the rank that held the store has ended
        self._step = 0
        self._attempt = 0  # at this step
        self._stepped_at = time.monotonic()
        self._step_seconds = 0.0
        self._post(0)

    def note_step(self) -> None:
        """It waits for no answer."""
        now = time.monotonic()
        took, self._stepped_at = now - self._stepped_at, now
        self._step_seconds = min(self._step_seconds or took, took)
        self._step, self._attempt = self._step + 1, 0
        self._post(self._step)

    def leave(self) -> None:
        self._post(_GONE)

    def meet(self, seconds: float, asks: bool = True) -> Outcome:
        """All that are here get the same answer. `seconds` are for ranks that have this step.

        Unless it `asks`, this rank is here only in case another does.
        """
        try:
            return Outcome.OTHERS_TRAIN if self._is_broken else self._meet(seconds, asks)
        except RuntimeError:
            self._is_broken = True
            return Outcome.OTHERS_TRAIN

    def _meet(self, seconds: float, asks: bool) -> Outcome:
        while self._board.check([key := f"{self._step}/{self._attempt}"]):
            self._attempt += 1  # others have given that one up before this rank came
        self._attempt += 1
        askers, arrived = divmod(self._board.add(f"{key}/arrived", 1 + asks * _ASKS), _ASKS)
        if arrived == len(self._places):
            return self._decide(key, Outcome.TOGETHER if askers else Outcome.NONE_ASKS)
        known: list[int] = []
        since, pause = time.monotonic(), 0.001
        while not self._board.check([key]):
            steps = list(map(int, self._board.multi_get(self._places)))
            if max(steps) > self._step:
                return self._decide(key, Outcome.OTHERS_TRAIN)
            if steps != known:
                known, since = steps, time.monotonic()
            patience = seconds if min(steps) == self._step else max(seconds, _SECONDS_WHEN_BEHIND)
            if time.monotonic() - since > patience + 3 * self._step_seconds:
                return self._decide(key, Outcome.TIMED_OUT)
            time.sleep(pause := min(2 * pause, 0.05))
        return Outcome(self._board.get(key).decode())

    def _decide(self, key: str, outcome: Outcome) -> Outcome:
        """The first decision holds."""
        return Outcome(self._board.compare_set(key, "", outcome.value).decode())

    def _post(self, step: int) -> None:
        try:
            if not self._is_broken:
                self._board.set(self._own_place, str(step))
        except RuntimeError:
            self._is_broken = True
