"""What the optimizers and the DDP wrappers of one process have in common."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn

from paceline import kvstore
from paceline.kvstore import KVStore, UsageError
from paceline.torch._backward import backward_on_calling_thread
from paceline.torch._final_save import FinalSave
from paceline.torch._keys import Keys
from paceline.torch._members import Members
from paceline.torch._model_file import prefix_of
from paceline.torch._passes import Passes
from paceline.torch._progress import LOG_EVERY, Progress
from paceline.torch.local_steps import LocalSteps

if TYPE_CHECKING:
    from paceline.torch._local.sharing import Sharing
    from paceline.torch._recovery.loop import Loop

# How the verdict's advice names what a script can change.
_PHRASES = {
    "async": 'a store of type `"dist_async"`',
    "balance": "`paceline.torch.DataLoader(..., balance=True)`",
    "wire-dtype": 'a store from `kvstore.create(wire_dtype="bfloat16")`',
    "local-steps": "`--local-steps {} --wire-dtype int4`",
    "prefetch": "the next batch's rows fetched ahead (`paceline.torch.prefetch`)",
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
        raise UsageError(
            f"store '{wanted}' was asked for, but this process has a {store.type} one.\n"
            "  Call paceline.kvstore.create() first, also before the len() of a DataLoader."
        )
    return store


class Names:
    """Of keys and collectives. Keys are never removed, so a name's second use gets a number."""

    def __init__(self) -> None:
        self.uses: Counter[str] = Counter()

    def take(self, name: str) -> str:
        self.uses[name] += 1
        return name if self.uses[name] == 1 else f"{name} ({self.uses[name]})"


class Job:
    """Lasts until its store closes. Worker 0, or in async mode the last, then saves the models."""

    @staticmethod
    def of(
        store: KVStore,
        settings: Mapping[str, object],
        phrases: Mapping[str, str] | None = None,
        local_steps: LocalSteps | None = None,
    ) -> "Job":
        """Collective. The first call describes the run."""
        if store not in _jobs:
            store.describe(
                {**settings, "local steps": local_steps} if local_steps else settings,
                local_settings={"framework": f"PyTorch {torch.__version__}"},
                log_every=LOG_EVERY,
                phrases={**_PHRASES, **(phrases or {})},
                lazy_keys=True,
                local_steps=local_steps.period if local_steps else 0,
            )
            _jobs[store] = Job(store, local_steps)
        if (chosen := _jobs[store].local_steps) != local_steps:
            raise UsageError(
                f"this job's local steps are {chosen}, and cannot become {local_steps}.\n"
                "  Give every DistributedOptimizer the same local_steps, or use --local-steps."
            )
        return _jobs[store]

    @staticmethod
    def find(store: KVStore) -> "Job | None":
        return _jobs.get(store)

    def __init__(self, store: KVStore, local_steps: LocalSteps | None) -> None:
        self.store = store
        self.local_steps = local_steps
        self.sharing: Sharing | None = None  # once a model takes local steps
        # The workers have no step in common, and each leases its batches.
        self.leases = store.is_async or (local_steps is not None and store.min_workers > 0)
        self.loop: Loop | None = None  # once the script tracks anything
        self.has_plain_pass = False  # over a paceline.torch.DataLoader, to train on
        self.balances = False  # a DataLoader with balance=True has begun a pass
        self.weight = 1.0  # of this worker's batch in the mean
        self.keys = Keys(store)
        self.members = Members(store)
        self.names = Names()
        self.passes = Passes(self.members, partial(self.names.take, "exchanges in use"))
        self.progress = Progress(store)
        self.models: dict[str, nn.Module] = {}  # by the prefix of their tensors' names
        # For each open optimizer, oldest first: brings its model up to date.
        self._synchronizers: list[Callable[[], None]] = []
        self._while_training = ExitStack()
        store.before_close(self._end)

    def add_model(self, model: nn.Module) -> str:
        """The model file gets its final `state_dict`. Returns the prefix of its names there."""
        for prefix, known in self.models.items():
            if known is model:
                return prefix
        prefix = prefix_of(len(self.models))
        self.models[prefix] = model
        return prefix

    @property
    def has_optimizer(self) -> bool:
        return bool(self._synchronizers)

    def add_optimizer(self, synchronize: Callable[[], None]) -> None:
        if not self._synchronizers and self.members.are_several:
            self._while_training.enter_context(backward_on_calling_thread())
        self._synchronizers.append(synchronize)

    def remove_optimizer(self, synchronize: Callable[[], None]) -> None:
        self._synchronizers.remove(synchronize)
        if not self._synchronizers:
            self._while_training.close()

    def before_end(self, callback: Callable[[], None]) -> None:
        """It runs before the models are saved, or else when the last optimizer is closed."""
        self._while_training.callback(callback)

    def is_led_by(self, synchronize: Callable[[], None]) -> bool:
        """The steps of the oldest open optimizer are those of the job."""
        return self._synchronizers[:1] == [synchronize]

    def synchronize(self) -> None:
        for synchronize in self._synchronizers:
            synchronize()

    def settle(self) -> None:
        """Collective. With local steps, leaves the shared weights on every worker."""
        if self.sharing is not None:
            self.sharing.settle()

    def object_to(self, flaw: str, advice: str, harm: str | None = "cannot resume exactly") -> None:
        """Raises if the job has an option that a script with this flaw could not honour.

        Otherwise it warns of the `harm`, if there is any.
        """
        store = self.store
        option = "--min-workers" if store.min_workers > 0 else store.checkpoint_option
        if option or store.resumed is not None:
            raise UsageError(
                f"{option or 'going on from a checkpoint'} needs a script that can resume, and "
                f"this one cannot: {flaw}.\n  {advice}"
            )
        if harm is not None and store.checkpoints and self.members.is_first:
            store.warn(f"this script {harm}: {flaw}. {advice}")

    def check_first_step(self) -> None:
        loop = self.loop
        if loop is None or not (loop.has_passed or loop.has_ended):
            self.object_to(
                "it takes steps outside the batches of a tracked DataLoader's epochs()",
                "Use a paceline.torch.DataLoader, call optimizer.track(loader=loader), and write "
                "the loop as `for epoch in loader.epochs(n):` around `for batch in loader:`.",
                # One that uses neither the loader nor track() most likely saves its own state.
                "takes no checkpoints" if loop is not None or self.has_plain_pass else None,
            )

    def _end(self) -> None:
        del _jobs[self.store]
        self._while_training.close()
        has_stopped = self.loop is not None and self.loop.has_stopped
        if self.sharing is not None:
            self.sharing.finish(has_stopped)
        self.progress.close()
        if has_stopped:
            return
        saver = FinalSave(self.store, self.members, self.models, self.synchronize)
        if self.loop is None or self.store.min_workers == 0:
            saver.by_one()
        elif self.loop.has_ended:
            saver.by_whoever_is_left()
        else:
            saver.with_stand_in(f"epoch {self.loop.epoch}")
