"""The optimizer that a script puts around its own."""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any, Literal, NoReturn, SupportsFloat

import torch
from torch import nn

from paceline.kvstore import KVStore, UsageError
from paceline.torch._average.strategy import Average
from paceline.torch._backward import untraced
from paceline.torch._job import Job, find_store
from paceline.torch._local.strategy import LocalUpdate
from paceline.torch._members import Members
from paceline.torch._plain_optimizers import watch_plain_optimizers
from paceline.torch._recovery.loop import Loop
from paceline.torch._replica import Replica, check_model, require_known
from paceline.torch._scalers import watch_scalers
from paceline.torch._servers.rules import check_group
from paceline.torch._servers.strategy import ServerUpdate
from paceline.torch._strategy import Strategy
from paceline.torch._tables.placement import place_for_optimizer, refuse_local_steps
from paceline.torch._tables.steps import TableSteps
from paceline.torch._tables.table import tables_among
from paceline.torch._wrappers import watch_wrappers
from paceline.torch.loader import DataLoader
from paceline.torch.local_steps import LocalSteps, choose

_OVERLAP = 'With `update="servers", overlap_forward=True`, that could overlap the next forward too.'
_NO_LOCAL_STEPS = (
    'local steps run the optimizer on each worker, so they cannot have update="servers" or async '
    "mode.\n  Leave that out. With --min-workers they wait for no slow worker either."
)


class DistributedOptimizer(torch.optim.Optimizer):
    """Trains `model` on all workers of a job, each with batches of its own.

        optimizer = paceline.torch.DistributedOptimizer(optimizer, model)

    Every worker makes it, once the model is on its device, and gets worker 0's weights. In sync
    mode they then take equally many steps. It takes over the exchange from a DDP wrapper around
    the model. A script that runs as a single process trains alone.

    update: with "workers", `backward()` leaves the mean over the workers in `.grad`, as under DDP,
        and each worker runs `optimizer`, which may be any. With "servers", they run SGD, Adam or
        AdamW on the gradients as backward yields them, and SGD, Adagrad or SparseAdam on sparse
        ones. None means "workers", or "servers" in async mode.
    store: a store, or the type of one to create, such as "dist_async". None means the one that the
        script has created, if any.
    local_gradients: with "servers", `.grad` stays this worker's own gradient, and only `step()`
        sends it. The script can then read or change it, as a GAN's loop does.
    max_grad_norm: each step first clips the mean gradient of this optimizer's parameters to this
        norm, as `clip_grad_norm_` does, wherever the update runs. In async mode it clips each
        worker's gradient. See also `grad_norm`; `math.inf` only measures it. Tables are left out.
    overlap_forward: with "servers", `step()` does not wait for the new weights, and a parameter
        waits at its next use. Call `synchronize()` before a read that PyTorch does not announce,
        such as by `torch.tensor`, `torch.func` or an extension.
    broadcast_buffers: whether all workers get worker 0's buffers, now and in each sync step.
    local_steps: for slow links. Each worker trains a copy of its own, and each weight is exchanged
        once in that many steps. None means the launcher's --local-steps, if any. The copies are
        equal after `synchronize()`, and after each pass over a tracked DataLoader.
    """

    # The groups, the state and the hooks stay those of the script's optimizer, so the base class's
    # constructor is not called.
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        *,
        update: Literal["workers", "servers"] | None = None,
        store: KVStore | str | None = None,
        local_steps: int | LocalSteps | None = None,
        local_gradients: bool = False,
        overlap_forward: bool = False,
        broadcast_buffers: bool = True,
        max_grad_norm: float | None = None,
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        _check_arguments(optimizer, model, update)
        local = choose(local_steps)
        limit = _read_limit(max_grad_norm)
        tables = tables_among(model.parameters())
        if tables and local is not None:
            refuse_local_steps(tables[0])
        self.optimizer = optimizer
        self.store = find_store(store)
        self.update = update or ("servers" if self.store.is_async else "workers")
        if local is not None and (self.update == "servers" or self.store.is_async):
            raise UsageError(_NO_LOCAL_STEPS)
        self._check_mode(local_gradients=local_gradients, overlap_forward=overlap_forward)
        known = {id(parameter) for parameter in model.parameters()}
        for group in optimizer.param_groups:
            self._check_group(group, known, model)

        self._job = Job.of(
            self.store,
            {
                "model": type(model).__name__,
                "parameters": sum(parameter.numel() for parameter in model.parameters()),
                "optimizer": type(optimizer).__name__,
                "update": f"on the {self.update}" + ", sent by step()" * local_gradients,
                "buffers": "worker 0's" if broadcast_buffers else "each worker's own",
                **({} if limit is None else {"clipping": f"to a norm of {limit:g}"}),
            },
            phrases={} if overlap_forward or local else {"overlap": _OVERLAP},
            local_steps=local,
        )
        self._replica = Replica.of(self._job, model)
        self._replica.prepare(self.update == "servers", broadcast_buffers)
        self._table_steps = TableSteps.of(optimizer) if tables else None
        if self._table_steps is not None:
            place_for_optimizer(self._job, model)
            self._table_steps.adopt(tables)
        # Lightning subclasses this class, and has a `_strategy` of its own.
        self._algorithm: Strategy
        if local is not None:
            self._algorithm = LocalUpdate(
                self._replica, optimizer, broadcast_buffers, self._end_step
            )
        elif self.update == "servers":
            self._algorithm = ServerUpdate(
                self._replica, optimizer, local_gradients, overlap_forward
            )
        else:
            self._algorithm = Average(self._replica, optimizer)
        self._algorithm.max_grad_norm = limit
        self._closed = False
        self._is_new = True
        self._replica.add(self._algorithm)
        self._job.add_optimizer(self._algorithm.synchronize)
        if self._job.is_led_by(self._algorithm.synchronize):
            self._job.progress.follow(model)
        watch_plain_optimizers()
        watch_scalers()
        watch_wrappers()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        def members(listed: list[dict[str, Any]]) -> list[list[int]]:
            return [list(map(id, group["params"])) for group in listed]

        if self._algorithm.on_servers and members(groups) != members(self.param_groups):
            raise UsageError(
                "param_groups cannot be regrouped while the update runs on the servers.\n"
                "  Use add_param_group(), or close() this optimizer and make another."
            )
        self.optimizer.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    @property
    def state(self) -> Any:
        return self._algorithm.state

    @state.setter
    def state(self, state: Any) -> None:
        self._algorithm.state = state

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """With `max_grad_norm`, the norm of the latest step's gradient before it was clipped.

        It is a float64 scalar, as for `record(grad_norm=optimizer.grad_norm)`, and None until a
        step has been applied. It may wait for the step's pushes, but not for the new weights.
        """
        return self._algorithm.grad_norm()

    def __getattr__(self, name: str) -> Any:
        # With that flag, GradScaler would leave the unscaling to this class.
        if name in ("optimizer", "_step_supports_amp_scaling"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r}, update={self.update!r})"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be pickled or copied; save its state_dict()")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """With the update on the workers, the optimizer sees the mean of a closure's loss."""
        if self._closed:
            raise UsageError("this DistributedOptimizer is closed")
        if self._is_new:
            self._check_first_step()
        if self._table_steps is None:
            loss = self._algorithm.step(closure)
        else:
            loss = self._table_steps.step(self._algorithm.step, closure)
        self._end_step()
        return loss

    def track(self, **objects: Any) -> None:
        """Adds to what checkpoints hold and joiners get, as in `track(loader=..., scheduler=...)`.

        One of them is the `DataLoader` whose `epochs()` the script loops over. The others have
        `state_dict()` and `load_state_dict()`. Every worker tracks the same, before that loop. The
        models and optimizers of all DistributedOptimizers, and the random generators, are included.
        """
        loop = Loop.of(self._job)
        for name, thing in objects.items():
            if isinstance(thing, DataLoader):
                thing.attach(loop)
            elif isinstance(thing, torch.utils.data.DataLoader):
                raise UsageError(
                    f"'{name}' is not Paceline's DataLoader, so its position cannot be tracked.\n"
                    "  Make it with paceline.torch.DataLoader, which takes the same arguments."
                )
            elif not isinstance(thing, DistributedOptimizer):
                loop.add(name, thing)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._algorithm.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes within it only add to this worker's gradients, as under DDP's."""
        before, self._replica.within_no_sync = self._replica.within_no_sync, True
        try:
            yield
        finally:
            self._replica.within_no_sync = before

    def synchronize(self) -> None:
        """Waits for the last step's weights, as needed with `overlap_forward` and in async mode.

        With local steps every worker calls it, and gets the shared weights. Under --min-workers
        only the end of a pass over the tracked DataLoader does that.
        """
        self._algorithm.synchronize()
        if not self._job.leases:
            self._job.settle()

    @untraced
    def record(self, samples: int = 0, **metrics: SupportsFloat) -> None:
        """Gives the log the means over this worker's latest batch, as in `record(loss=loss)`.

        It may come before or after `step()`. `samples` overrides the batch's size, which is
        otherwise taken from the DataLoader, or from the first axis of the model's input. A
        tensor is read a step later, so that the script does not wait for its GPU.
        """
        self._job.progress.record(samples, metrics)

    def end_epoch(self, samples: int | None = None, **validation: SupportsFloat) -> None:
        """Ends an epoch in the log. Every worker calls it.

        `validation` has the means over the `samples` that this worker has evaluated, if any.
        Without `samples`, those count that the model has seen since its last training pass,
        under `eval()` and `no_grad()`.
        """
        self._job.progress.end_epoch(samples, validation)
        if self._job.loop is None:
            self._job.settle()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every worker adds the same group. Its parameters are already the model's."""
        self.optimizer.add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1], self._replica.names, self._replica.model)
            self._algorithm.adopt_group()
        except UsageError:
            self.param_groups.pop()
            raise
        self._replica.route_gradients()

    def state_dict(self) -> dict[str, Any]:
        """That of the script's optimizer, wherever the update runs. One worker alone may ask."""
        return self._algorithm.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every worker loads the same."""
        self._algorithm.load_state_dict(state_dict)

    def close(self) -> None:
        """Gives the script's optimizer its state back, and frees the model for another.

        A script that just ends need not call it.
        """
        if self._closed:
            return
        strategy = self._algorithm
        strategy.close()
        if self._table_steps is not None:
            self._table_steps.adopt([])
        self._closed, self._algorithm = True, Average(self._replica, self.optimizer)
        self._job.remove_optimizer(strategy.synchronize)
        self._replica.remove(strategy)

    def _around_unscaling(self, scaler: torch.amp.GradScaler) -> AbstractContextManager[None]:
        # The servers apply the step within it, and a step that is skipped never comes to `step`.
        if self._is_new and not self._closed:
            self._check_first_step()
        rows_overflowed = self._table_steps is not None and self._table_steps.overflowed
        return self._algorithm.around_unscaling(scaler, rows_overflowed)

    @untraced
    def _check_first_step(self) -> None:
        self._job.check_first_step()
        self._is_new = False

    @untraced
    def _end_step(self) -> None:
        self._algorithm.has_stepped = True
        self._replica.after_step(self._algorithm)
        if self._job.is_led_by(self._algorithm.synchronize):
            self._job.progress.follow(self._replica.model)
            self._job.progress.end_step(self.param_groups[0].get("lr"))

    def _check_mode(self, **options_of_servers: bool) -> None:
        Members(self.store).require_all_ranks()
        if self.update == "servers":
            return
        if self.store.is_async:
            raise UsageError('async mode has no mean of gradients, so it needs update="servers"')
        for option, chosen in options_of_servers.items():
            if chosen:
                raise UsageError(f'{option}=True needs update="servers"')

    def _check_group(self, group: dict[str, Any], known: Container[int], model: nn.Module) -> None:
        require_known(group["params"], known)
        if self.update == "servers":
            check_group(self.optimizer, group, model)


def _read_limit(limit: object) -> float | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) > 0:
        raise UsageError(f"max_grad_norm must be above 0, or None for no clipping, not {limit!r}")
    return float(limit)


def _check_arguments(optimizer: object, model: nn.Module, update: object) -> None:
    if isinstance(optimizer, DistributedOptimizer):
        raise UsageError("the optimizer is a DistributedOptimizer already")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"the first argument must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    if update not in (None, "workers", "servers"):
        raise UsageError(f'update must be "workers" or "servers", not {update!r}')
    check_model(model)
