"""A script's part of the job's checkpoints."""

from collections.abc import Callable

import numpy as np

from paceline.kvstore import Error, KVStore
from paceline.torch._job import Job
from paceline.torch._recovery.archive import Archive, Bytes, unpack
from paceline.torch._recovery.bookmark import Bookmark
from paceline.torch._recovery.models import require_finite
from paceline.torch._recovery.tracked import Snapshot, Tracked

WEIGHTS = "model.safetensors"
SHARED = "shared.safetensors"
_OWN = "worker-"


def name_of_own(place: int) -> str:
    return f"{_OWN}{place}.safetensors"


def take(job: Job, tracked: Tracked, step: int, bookmark: Bookmark, is_first: bool) -> None:
    """Collective. The store sends the state in the background."""
    store = job.store
    job.synchronize()
    try:
        require_finite(job.models, step)
    except Error:
        store.withdraw_marks("training has diverged")
        raise
    states = {WEIGHTS: tracked.weights(), SHARED: tracked.shared()} if is_first else {}
    states[name_of_own(store.place)] = tracked.own(is_first)
    for name, state in states.items():
        for piece in Archive(state).pieces():
            store.write_state(name, piece)
    for model in tracked.shared_models:
        model.save()
    store.checkpoint(step, bookmark.to_json())


def read(store: KVStore) -> Callable[[], Snapshot]:
    """Of the checkpoint that is resumed. Each call of the result gives new tensors."""
    assert store.resumed is not None
    sizes = store.resumed.states

    def read_file(name: str) -> Bytes:
        data = np.empty(sizes[name], np.uint8)
        store.read_state(name, data)
        return data

    has_own = name_of_own(store.place) in sizes
    own_name = name_of_own(store.place) if has_own else min(n for n in sizes if n.startswith(_OWN))
    weights = read_file(WEIGHTS) if WEIGHTS in sizes else None
    shared, own = read_file(SHARED), read_file(own_name)

    def snapshot() -> Snapshot:
        found = Snapshot(
            weights if weights is None else unpack(weights, to_gpu=False),
            unpack(shared),
            unpack(own),
        )
        return found if has_own else found.for_another_worker()

    return snapshot
