"""The keys that a script's optimizers have made, of which a joiner must learn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.kvstore import KeyInit, KVStore, TableInit

_OF_TABLES = ("key", "rows", "width", "admit_after", "memory_limit", "saved")


class Keys:
    """None of them is in the model file."""

    def __init__(self, store: KVStore) -> None:
        self.history: list[list[dict[str, Any]]] = []  # each init's keys, without their values
        self._store = store
        self._known: set[object] = set()

    def init(self, keys: Sequence[KeyInit]) -> None:
        """Collective, unless they have come with `catch_up`."""
        new = [each for each in keys if each.key not in self._known]
        if not new:
            return
        self._store.init_keys(new)
        self._known.update(each.key for each in new)
        self.history.append(list(map(_describe, new)))

    def init_tables(self, tables: Sequence[TableInit]) -> None:
        """Likewise."""
        new = [each for each in tables if each.key not in self._known]
        if not new:
            return
        self._store.init_tables(new)
        self._known.update(each.key for each in new)
        self.history.append([{name: getattr(t, name) for name in _OF_TABLES} for t in new])

    def catch_up(self, history: list[list[dict[str, Any]]]) -> None:
        """For a joiner, whose values are never read."""
        for keys in history[len(self.history) :]:
            if "width" in keys[0]:
                self.init_tables([TableInit(**each) for each in keys])
            else:
                self.init([_stand_in(**each) for each in keys])


def _describe(key: KeyInit) -> dict[str, Any]:
    fields = {name: getattr(key, name) for name in ("key", "shape", "axis_order", "transient")}
    return {**fields, "zeros": key.value is None}


def _stand_in(zeros: bool, **fields: Any) -> KeyInit:
    value = None if zeros else np.zeros(fields["shape"], np.float32)
    return KeyInit(value=value, saved=False, **fields)
