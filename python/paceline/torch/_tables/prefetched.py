"""A table's look-ups that have been started, and that no forward pass has taken yet."""

from collections import deque
from dataclasses import dataclass

from paceline.kvstore import LookUp

_MOST_BATCHES = 8


@dataclass(slots=True)
class Batch:
    look_ups: list[tuple[bytes, LookUp]]  # each with the ids that it was asked for
    training: bool
    ahead: bool  # only then do they follow the table's changes
    steps_left: int  # that it may wait for its use


class Prefetched:
    def __init__(self) -> None:
        self._batches: deque[Batch] = deque(maxlen=_MOST_BATCHES)

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)

    def has(self, ids: bytes, training: bool) -> bool:
        return self._find(ids, training) is not None

    def take(self, ids: bytes, training: bool) -> LookUp | None:
        if (found := self._find(ids, training)) is None:
            return None
        number, index = found
        look_ups = self._batches[number].look_ups
        if len(look_ups) == 1:
            del self._batches[number]
        return look_ups.pop(index)[1]

    def end_step(self) -> list[Batch]:
        """Drops the stale ones. It also gives up those that the step outdates, and returns them."""
        waiting = [each for each in self._batches if each.steps_left > 0]
        for batch in waiting:
            batch.steps_left -= 1
        self._batches.clear()
        self._batches.extend(each for each in waiting if each.ahead)
        return [each for each in waiting if not each.ahead]

    def clear(self) -> None:
        self._batches.clear()

    def _find(self, ids: bytes, training: bool) -> tuple[int, int] | None:
        for number, batch in enumerate(self._batches):
            for index, (asked, _) in enumerate(batch.look_ups):
                if asked == ids and batch.training == training:
                    return number, index
        return None
