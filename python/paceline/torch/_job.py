"""What the optimizers and the DDP wrappers of one process have in common."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from paceline import kvstore
from paceline.kvstore import KVStore, UsageError
from paceline.torch._backward import backward_on_calling_thread
from paceline.torch._members import Members
from paceline.torch._model_file import ModelState, prefix_of, save_models
from paceline.torch._passes import Passes
from paceline.torch._progress import LOG_EVERY, Progress

# How the verdict's advice names what a script can change.
_PHRASES = {
    "async": 'a store of type `"dist_async"`',
    "wire-dtype": 'a store from `kvstore.create(wire_dtype="bfloat16")`',
    "transport": "shared memory, which `shared_memory=False` turns off",
    "loader": "a DataLoader that keeps up (more `num_workers`, cores for them, and "
    "`persistent_workers=True`)",
}

_jobs: dict[KVStore, "Job"] = {}
# A notebook may train alone, and then fork workers.
os.register_at_fork(after_in_child=_jobs.clear)


def find_store(wanted: KVStore | str | None) -> KVStore:
    """A process has one store with servers, so one that the script has made is used."""
    if isinstance(wanted, KVStore):
        return wanted

    def suits(store: KVStore) -> bool:
        return wanted is None or ("async" in wanted) == store.is_async

    store = kvstore.current() or next(filter(suits, _jobs), None)
    if store is None:
        return kvstore.create(wanted)
    if not suits(store):
        raise UsageError(f"store '{wanted}' was asked for, but this process has a {store.type} one")
    return store


class Names:
    """Of keys and collectives. Keys are never removed, so a name's second use gets a number."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def take(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name} ({self._uses[name]})"


class Job:
    """Lasts until its store closes. Worker 0, or in async mode the last, then saves the models."""

    @staticmethod
    def of(
        store: KVStore, settings: Mapping[str, object], phrases: Mapping[str, str] | None = None
    ) -> "Job":
        """Collective. The first call describes the run."""
        if store.checkpoint_steps > 0:
            raise UsageError(
                "Paceline takes no checkpoints of a PyTorch script, so --checkpoint-steps would "
                "save nothing.\n  Leave it out, and call torch.save in the script."
            )
        if store not in _jobs:
            store.describe(
                settings,
                local_settings={"framework": f"PyTorch {torch.__version__}"},
                log_every=LOG_EVERY,
                phrases={**_PHRASES, **(phrases or {})},
            )
            _jobs[store] = Job(store)
        return _jobs[store]

    def __init__(self, store: KVStore) -> None:
        self.store = store
        self.members = Members(store)
        self.names = Names()
        self.passes = Passes(self.members, partial(self.names.take, "exchanges in use"))
        self.progress = Progress(store)
        self._models: dict[str, nn.Module] = {}  # by the prefix of their tensors' names
        # For each open optimizer, oldest first: brings its model up to date.
        self._synchronizers: list[Callable[[], None]] = []
        self._while_training = ExitStack()
        store.before_close(self._end)

    def add_model(self, model: nn.Module) -> str:
        """The model file gets its final `state_dict`. Returns the prefix of its names there."""
        for prefix, known in self._models.items():
            if known is model:
                return prefix
        prefix = prefix_of(len(self._models))
        self._models[prefix] = model
        return prefix

    @property
    def has_optimizer(self) -> bool:
        return bool(self._synchronizers)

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

    def _end(self) -> None:
        del _jobs[self.store]
        self._while_training.close()
        self.progress.close()
        saves = self._is_last() if self.store.is_async else self.members.is_first
        for synchronize in self._synchronizers:
            synchronize()
        if saves and self._models and self.store.num_servers > 0:
            states = {prefix: ModelState.of(model) for prefix, model in self._models.items()}
            save_models(self.store, states)

    def _is_last(self) -> bool:
        """Async. A barrier would not do: a worker that exits with an error must not wait."""
        self.store.wait_all()
        (finished,) = self.members.reduce("workers that have finished", [1], partial=True)
        return finished == self.members.count
