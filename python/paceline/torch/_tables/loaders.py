"""Where the workers meet to load a table. One that comes alone gets an error, and does not hang.

The job finds a deadlock only among calls of its store, and the others may wait for the loader in a
collective of torch.distributed. So a loader leaves a note in that library's store. A rank that
waits in a collective which the loader has not begun reads it on a thread, and comes to object.
"""

import atexit
import contextlib
import json
import os
import threading
import weakref

import torch.distributed as dist

from paceline._torch_ranks import Ranks
from paceline._whereabouts import waits_in_collective
from paceline.kvstore import KVStore, UsageError
from paceline.torch._members import Members
from paceline.torch._tables._private import count_collectives

_SECONDS_BETWEEN_LOOKS = 1.0
_known: weakref.WeakKeyDictionary[KVStore, "Loaders"] = weakref.WeakKeyDictionary()


class Loaders:
    @staticmethod
    def of(store: KVStore) -> "Loaders":
        """From the first call on, this worker objects if it is left out."""
        if store.num_workers == 1:
            return Loaders(store)
        if store not in _known:
            _known[store] = Loaders(store)
            _known[store].start_watching()
        return _known[store]

    def __init__(self, store: KVStore) -> None:
        self._store = store
        self._members = Members(store)
        self._meetings = 0  # that this worker has been at

    def gather(self, table: str) -> None:
        """Collective. Afterwards no worker has a call under way."""
        self._store.wait_all()
        key = self._key()
        with contextlib.suppress(RuntimeError):  # the rank that held the notes has ended
            if (notes := self._notes()) is not None:
                notes.set(key, json.dumps([table, count_collectives()]))
        (absent,) = self._members.reduce(_name_for(table), [0])
        self._meetings += 1
        with contextlib.suppress(RuntimeError):
            if (notes := self._notes()) is not None:
                notes.delete_key(key)
        if absent:
            raise UsageError(
                f"worker {self._store.rank} has called load_state_dict() for table '{table}', "
                "while another waits for it in torch.distributed, as in a barrier. The table was "
                "not loaded.\n  All workers share its rows, so call load_state_dict() on all."
            )

    def part(self, table: str) -> None:
        """Collective. Afterwards all read what one has written."""
        self._store.wait_all()
        self._members.reduce(_name_for(table), [0])

    def _key(self) -> str:
        return f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/load {self._meetings}"

    def _notes(self) -> "dist.Store | None":
        size = self._store.num_workers
        if size == 1 or not dist.is_initialized() or dist.get_world_size() != size:
            return None
        return Ranks(dist.get_rank(), size, has_group=True).open_store()

    def start_watching(self) -> None:
        ended = threading.Event()
        thread = threading.Thread(target=self._watch, args=(ended,), daemon=True)
        thread.start()

        def stop() -> None:
            ended.set()
            thread.join(5 * _SECONDS_BETWEEN_LOOKS)

        self._store.before_close(stop)
        atexit.register(stop)  # after a failure

    def _watch(self, ended: threading.Event) -> None:
        before = None
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            # The script may end its process group at any moment.
            with contextlib.suppress(RuntimeError, ValueError):
                begun = count_collectives() if waits_in_collective() else None
                if begun is not None and begun == before:
                    self._object_if_awaited(begun)
                before = begun

    def _object_if_awaited(self, begun: int) -> None:
        notes, key = self._notes(), self._key()
        if notes is None or not notes.check([key]):
            return
        table, begun_by_loader = json.loads(notes.get(key))
        if begun_by_loader < begun:
            self._meetings += 1
            self._members.contribute(_name_for(table), [1])


def _name_for(table: str) -> str:
    return f"load_state_dict() for table {table}, which all workers must call"
