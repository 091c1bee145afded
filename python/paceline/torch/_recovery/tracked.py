"""All that a script needs to go on, apart from its place in the data."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.kvstore import UsageError
from paceline.torch import _random_state
from paceline.torch._job import Job
from paceline.torch._local.shared_model import SharedModel
from paceline.torch._recovery.archive import Archive
from paceline.torch._recovery.models import Mismatch, load_weights, weights_of
from paceline.torch._recovery.schedules import SchedulePace
from paceline.torch._replica import Replica, replicas
from paceline.torch._strategy import Strategy
from paceline.torch._tables.table import Handle, Table, dense_only, living

# An object with a larger state, such as an average of the weights, is taken to be equal on all.
_MOST_OWN_BYTES = 1 << 20


@dataclass
class Snapshot:
    weights: dict[str, Any] | None  # None: `shared` has those that the servers lack
    shared: dict[str, Any]  # the first worker's
    own: dict[str, Any]

    def for_another_worker(self) -> "Snapshot":
        """Two workers must not draw the same numbers."""
        own = {name: part for name, part in self.own.items() if not name.startswith("random")}
        return Snapshot(self.weights, self.shared, own)


class Tracked:
    """The job's models and optimizers, the objects given to `track`, and the random generators."""

    def __init__(self, job: Job) -> None:
        self.objects: dict[str, Any] = {}
        self.pace = SchedulePace(self.objects, job.leases)
        self._job = job
        self._trainable_at_start: dict[str, bool] = {}
        self._random_at_epoch: _random_state.RandomState | None = None

    @property
    def replicas(self) -> list[Replica]:
        return [each for each in replicas if each.job is self._job and each.strategies]

    @property
    def strategies(self) -> list[Strategy]:
        return [strategy for replica in self.replicas for strategy in replica.strategies]

    @property
    def shared_models(self) -> list[SharedModel]:
        return [each.shared for each in self.replicas if each.shared is not None]

    def add(self, name: str, thing: Any) -> None:
        if not all(
            callable(getattr(thing, call, None)) for call in ("state_dict", "load_state_dict")
        ):
            raise TypeError(
                f"track() needs objects with state_dict() and load_state_dict(), and '{name}' is a "
                f"{type(thing).__name__}."
            )
        if self.objects.get(name, thing) is not thing:
            raise UsageError(f"another object is tracked as '{name}' already")
        covered = [*self._job.models.values(), *(each.optimizer for each in self.strategies)]
        if not any(thing is each for each in covered):
            self.objects[name] = thing

    def start(self) -> None:
        self._trainable_at_start = {name: each.requires_grad for name, each in self._parameters()}

    def start_epoch(self) -> None:
        """What the script draws before its batches, it draws again when this epoch is resumed."""
        self._random_at_epoch = _random_state.capture(self._gpus())

    def weights(self) -> dict[str, Any]:
        self._job.synchronize()
        return weights_of(self._job.models)

    def unserved_weights(self) -> dict[str, Any]:
        strategies = self.strategies
        return {
            name: value
            for name, value in weights_of(self._job.models, keep_vars=True).items()
            if not any(strategy.serves(value) for strategy in strategies)
        }

    @dense_only()
    def shared(self) -> dict[str, Any]:
        return {
            "mode": self._describe(),
            "tables": self._describe_tables(),
            "rates of tables": {table.name: table.rule.lr for _, table in self._tables()},
            "optimizers": [each.state_on_workers() for each in self.strategies],
            "local steps": [each.common_state() for each in self.shared_models],
            "objects": {name: each.state_dict() for name, each in self.objects.items()},
            # Only what training has changed, so that a resumed script may freeze other layers.
            "trainable": {
                name: each.requires_grad
                for name, each in self._parameters()
                if each.requires_grad != self._trainable_at_start.get(name)
            },
        }

    @dense_only()
    def own(self, is_first: bool) -> dict[str, Any]:
        """What may differ between workers. The first's is mostly within `shared` and `weights`."""
        accumulating = {id(p) for s in self.strategies if not s.has_stepped for p in s.parameters()}
        gradients = {
            name: each.grad
            for name, each in (self._parameters() if accumulating else ())
            if id(each) in accumulating and each.grad is not None
        }
        return {
            "random": _random_state.capture(self._gpus()),
            "random at epoch": self._random_at_epoch,
            "gradients": gradients,
            "row gradients": {n: t.gradients.on_host() for n, t in self._tables() if t.gradients},
            "schedules": dict(self.pace.made),
            "objects": {} if is_first else dict(self._small_objects()),
            "buffers": {} if is_first else self._unshared_buffers(),
            **self._own_of_local_steps(is_first),
        }

    def for_joiners(self) -> Snapshot:
        """With local steps the link is slow. A joiner has pulled the weights that are trained, and
        its optimizers begin afresh."""
        shared, own = self.shared(), self.own(is_first=True)
        if self._job.local_steps is None:
            return Snapshot(self.weights(), shared, own).for_another_worker()
        for each in shared["optimizers"]:
            each["optimizer"] = {k: v for k, v in each["optimizer"].items() if k != "state"}
        shared["unserved"], own["gradients"] = self.unserved_weights(), {}
        return Snapshot(None, shared, own).for_another_worker()

    @dense_only()
    def restore(self, snapshot: Snapshot, moment: str) -> None:
        """Raises Mismatch. `moment` names the random state to take, if the snapshot has it."""
        shared, own = snapshot.shared, snapshot.own
        self._require_alike(shared)
        parameters = dict(self._parameters())
        for name in parameters.keys() & shared["trainable"].keys():
            parameters[name].requires_grad_(shared["trainable"][name])
        optimizers = own.get("optimizers") or shared["optimizers"]
        for strategy, state in zip(self.strategies, optimizers, strict=True):
            _require_same_groups(strategy.optimizer, state["optimizer"])
            strategy.load_state_on_workers(state)
        self._restore_weights(snapshot)
        for number, model in enumerate(self.shared_models):
            model.restore(shared["local steps"][number], own["local steps"][number])
        for name, thing in self.objects.items():
            try:
                thing.load_state_dict(own["objects"].get(name, shared["objects"][name]))
            except (KeyError, RuntimeError, ValueError) as error:
                raise Mismatch(f"'{name}' refuses its saved state: {error}") from error
        for name, gradient in own["gradients"].items():
            like = parameters[name]
            is_sparse = gradient.is_sparse
            like.grad = (
                gradient.to(like.device) if is_sparse else torch.empty_like(like).copy_(gradient)
            )
        for name, table in self._tables():
            table.gradients.replace(own.get("row gradients", {}).get(name, []))
            table.rule.lr = shared["rates of tables"][table.name]
        accumulating = {id(parameters[name]) for name in own["gradients"]}
        for strategy in self.strategies:
            strategy.has_stepped = accumulating.isdisjoint(map(id, strategy.parameters()))
        self.pace.made = Counter(own["schedules"])
        if own.get(moment) is not None:
            _random_state.restore(own[moment], self._gpus())

    def _restore_weights(self, snapshot: Snapshot) -> None:
        """In sync mode the script may have changed weights since the servers' last update."""
        is_async = self._job.store.is_async
        for strategy in () if is_async else self.strategies:
            strategy.fetch_weights()
        partial = snapshot.weights is None
        weights = snapshot.shared["unserved"] if partial else snapshot.weights
        load_weights(self._job.models, weights | snapshot.own["buffers"], partial)
        for strategy in self.strategies if is_async else ():
            strategy.fetch_weights()

    def _own_of_local_steps(self, is_first: bool) -> dict[str, Any]:
        """With leased batches no resume is exact, and all take the first worker's optimizers."""
        if self._job.local_steps is None:
            return {}
        strategies = () if is_first or self._job.leases else self.strategies
        return {
            "optimizers": [each.state_on_workers() for each in strategies],
            "local steps": [each.own_state() for each in self.shared_models],
        }

    def _describe(self) -> str:
        kinds = (
            f"{type(each.optimizer).__name__} on the {'servers' if each.on_servers else 'workers'}"
            for each in self.strategies
        )
        if self._job.local_steps is not None:
            return (
                f"{' and '.join(kinds)}, with local steps{' and --min-workers' * self._job.leases}"
            )
        return f"{' and '.join(kinds)}, in {'async' if self._job.store.is_async else 'sync'} mode"

    def _describe_tables(self) -> list[str]:
        return [f"'{table.name}' with {table.rule.name}" for _, table in self._tables()]

    def _require_alike(self, shared: Mapping[str, Any]) -> None:
        if shared["mode"] != self._describe():
            raise Mismatch(
                f"the update is by {shared['mode']} there, and by {self._describe()} here"
            )
        for table in sorted({*shared.get("tables", ())} ^ {*self._describe_tables()}):
            where = "there, and not here" if table in shared.get("tables", ()) else "only here"
            raise Mismatch(f"the model has the table {table} {where}")
        for name in sorted(shared["objects"].keys() ^ self.objects.keys()):
            where = "here, and not there" if name in self.objects else "there, and not here"
            raise Mismatch(f"'{name}' is tracked {where}")

    def _small_objects(self) -> Iterator[tuple[str, Any]]:
        for name, thing in self.objects.items():
            if not isinstance(thing, nn.Module | Optimizer):
                state = thing.state_dict()
                if Archive({name: state}).size <= _MOST_OWN_BYTES:
                    yield name, state

    def _unshared_buffers(self) -> dict[str, Any]:
        apart = [each.model for each in self.replicas if not each.shares_buffers]
        models = {prefix: each for prefix, each in self._job.models.items() if each in apart}
        buffers = {id(buffer) for model in apart for buffer in model.buffers()}
        return {n: v for n, v in weights_of(models, keep_vars=True).items() if id(v) in buffers}

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return (each for replica in self.replicas for each in replica.parameters)

    def _tables(self) -> Iterator[tuple[str, Table]]:
        parameters = self._parameters() if living else ()
        return ((name, each.table) for name, each in parameters if type(each) is Handle)

    def _gpus(self) -> list[torch.device]:
        if not torch.cuda.is_initialized():
            return []
        return list(dict.fromkeys(each.device for _, each in self._parameters() if each.is_cuda))


def _require_same_groups(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    there, here = (
        [len(group["params"]) for group in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if there != here:
        raise Mismatch(f"the optimizer's groups have {there} parameters there, and {here} here")
