"""What the optimizers of one process have in common."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from paceline import kvstore
from paceline.kvstore import KeyInit, KVStore, Optimizer, PushPull, UsageError
from paceline.torch._backward import backward_on_calling_thread
from paceline.torch._forwards import forwards
from paceline.torch._keys import KeyNames
from paceline.torch._progress import Progress
from paceline.torch._replica import Replica

_FINISHED = "workers that have finished"
_ADD = Optimizer("sgd", learning_rate=-1.0)
# How the verdict's advice names what a script can change.
_PHRASES = {
    "async": 'a store of type `"dist_async"`',
    "wire-dtype": 'a store from `kvstore.create(wire_dtype="bfloat16")`',
    "transport": "shared memory, which `shared_memory=False` turns off",
    "loader": "a DataLoader that keeps up (more `num_workers`, cores for them, and "
    "`persistent_workers=True`)",
}
_OVERLAP = {"overlap": 'With `update="servers"`, that could overlap the next forward pass too.'}

_jobs: dict[KVStore, "Job"] = {}


def find_store(wanted: KVStore | str | None) -> KVStore:
    """A process has one store with servers, so one that the script has made is used."""
    if isinstance(wanted, KVStore):
        return wanted
    store = kvstore.current() or next(iter(_jobs), None)
    if store is None:
        return kvstore.create(wanted)
    if wanted is not None and ("async" in wanted) != store.is_async:
        raise UsageError(f"store '{wanted}' was asked for, but this process has a {store.type} one")
    return store


class Job:
    """Lasts until its store closes. Worker 0, or in async mode the last, then saves the models."""

    @staticmethod
    def of(store: KVStore, settings: Mapping[str, object]) -> "Job":
        """Collective. The first call describes the run."""
        if store not in _jobs:
            _jobs[store] = Job(store, settings)
        return _jobs[store]

    def __init__(self, store: KVStore, settings: Mapping[str, object]) -> None:
        if store.joined_late or store.resumed is not None or store.min_workers > 0:
            raise UsageError(
                "DistributedOptimizer supports none of --min-workers, --join and --resume.\n"
                "  Save and load the state_dict of the model and of the optimizer in the script."
            )
        unsaved = "DistributedOptimizer takes no checkpoints: use torch.save in the script"
        updates_here = str(settings.get("update")).startswith("on the workers")
        store.describe(
            settings,
            local_settings={"framework": f"PyTorch {torch.__version__}"},
            warnings=[unsaved] if store.checkpoint_steps > 0 else [],
            phrases=_PHRASES | _OVERLAP if updates_here else _PHRASES,
            saved_keys_are_copies=True,
        )
        if store.is_async:
            store.init_keys([KeyInit(_FINISHED, np.zeros(1, np.float32), _ADD, saved=False)])
        self.store = store
        self.names = KeyNames()
        self.progress = Progress(store)
        # For each open optimizer, oldest first: brings its model up to date.
        self._synchronizers: list[Callable[[], None]] = []
        self._while_training = ExitStack()
        self._replicas: list[Replica] = []
        forwards.listen(self.progress.before_forward)
        store.before_close(self._end)

    def add_optimizer(self, synchronize: Callable[[], None]) -> None:
        if not self._synchronizers and self.store.num_workers > 1:
            self._while_training.enter_context(backward_on_calling_thread())
        self._synchronizers.append(synchronize)

    def remove_optimizer(self, synchronize: Callable[[], None]) -> None:
        self._synchronizers.remove(synchronize)
        if not self._synchronizers:
            self._while_training.close()

    def is_led_by(self, synchronize: Callable[[], None]) -> bool:
        """The steps of the oldest open optimizer are those of the job."""
        return self._synchronizers[:1] == [synchronize]

    def replica_of(self, model: nn.Module) -> Replica:
        """Collective."""
        wanted = {id(parameter) for parameter in model.parameters()}
        for replica in reversed(self._replicas):
            known = replica.parameter_ids()
            if known == wanted:
                return replica
            if replica.optimizers > 0 and not known.isdisjoint(wanted):
                raise UsageError(
                    "this model shares some of its parameters with that of another "
                    "DistributedOptimizer.\n  Give both the whole model, or close() the other."
                )
        prefix = f"model{len(self._replicas)}." if self._replicas else ""
        self._replicas.append(Replica(self.store, self.names, prefix, model))
        return self._replicas[-1]

    def _end(self) -> None:
        forwards.forget(self.progress.before_forward)
        del _jobs[self.store]
        self._while_training.close()
        self.progress.flush()
        saves = self._is_last() if self.store.is_async else self.store.rank == 0
        for synchronize in self._synchronizers:
            synchronize()
        if saves and self.store.num_servers > 0:
            for replica in self._replicas:
                replica.file.save()

    def _is_last(self) -> bool:
        """Async. A barrier would not do: a worker that exits with an error must not wait."""
        self.store.wait_all()
        count = np.ones(1, np.float32)
        self.store.exchange(PushPull(_FINISHED, count, count)).wait()
        return bool(count[0] == self.store.num_workers)
