"""One model, of which every worker has a copy."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline.kvstore import UsageError
from paceline.torch._average.gradients import Gradients
from paceline.torch._backward import on_gradient, require_trainable, untraced
from paceline.torch._buffers import Buffers
from paceline.torch._digest import ReplicaCheck
from paceline.torch._job import Job
from paceline.torch._packet import broadcast, is_plain
from paceline.torch._strategy import Strategy

replicas: list["Replica"] = []  # of the stores that are open


def check_model(model: nn.Module) -> None:
    """Raises unless the model can be trained through a store."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(
                f"'{name}' has no values yet.\n  Load the model, or run a lazy one once, first."
            )
    for name, parameter in model.named_parameters():
        if not (parameter.is_cpu or parameter.is_cuda):
            raise UsageError(f"'{name}' is on {parameter.device}; use a CPU or a CUDA device")
        if parameter.requires_grad:
            require_trainable(name, parameter)
            if not is_plain(parameter):
                raise UsageError(
                    f"'{name}' is sparse, or sharded as by FSDP, and each worker must hold all of "
                    "it.\n  Use the optimizer as it is: Paceline then observes the training."
                )


class Replica:
    """What the optimizers of one model have in common. Its calls are collective.

    Each gradient goes to the strategy whose optimizer has its parameter. Those that no server
    updates are averaged, also if they belong to a plain optimizer.
    """

    @staticmethod
    def of(job: Job, model: nn.Module) -> "Replica":
        wanted = {id(parameter) for parameter in model.parameters()}
        for replica in reversed(replicas):
            if replica.job is job and replica.names.keys() == wanted:
                return replica
            if replica.strategies and not wanted.isdisjoint(replica.names):
                raise UsageError(
                    "this model shares some of its parameters with that of another "
                    "DistributedOptimizer.\n  Give both the whole model, or close() the other."
                )
        replicas.append(Replica(job, model))
        job.store.before_close(partial(replicas.remove, replicas[-1]))
        return replicas[-1]

    def __init__(self, job: Job, model: nn.Module) -> None:
        self.job = job
        self.model = model
        prefix = job.add_model(model)
        self._parameters = [(prefix + name, each) for name, each in model.named_parameters()]
        self.names = {id(parameter): name for name, parameter in self._parameters}
        self.strategies: list[Strategy] = []  # of its open optimizers
        self.gradients: Gradients | None = None  # if there are any to average
        self.within_no_sync = False
        self.within_no_sync_of_ddp = False  # its latest training forward in this step was
        self._buffers: Buffers | None = None
        self._check: ReplicaCheck | None = None
        self._unserved: list[str] | None = None  # what `gradients` and `_check` were made for
        self._hooks: list[RemovableHandle] = []

    def prepare(self, on_servers: bool, sends_buffers: bool) -> None:
        """For one more optimizer. Without any, the copies may have drifted apart."""
        job = self.job
        if self.strategies and self.strategies[0].on_servers != on_servers:
            raise UsageError(
                "another DistributedOptimizer updates this model on the "
                f"{'workers' if on_servers else 'servers'}.\n"
                "  Give both the same `update`, or close() the other."
            )
        if job.members.count == 1:
            return
        if not self.strategies:
            facts = [f"'{n}' of {p.dtype} and shape {tuple(p.shape)}" for n, p in self._parameters]
            job.members.require_alike("weights", facts)
            broadcast(job.store, "weights", (p for _, p in self._parameters if is_plain(p)))
            self._buffers = None
        if sends_buffers and self._buffers is None:
            buffers = Buffers(job, self.model)
            self._buffers = None if job.store.is_async else buffers

    def require_free(self, parameters: Iterable[torch.Tensor], but_for: Strategy) -> None:
        """The servers keep one copy of a parameter's weights for each optimizer of it."""
        others = (each for each in self.strategies if each is not but_for)
        taken = {id(parameter) for each in others for parameter in each.parameters()}
        for parameter in parameters:
            if id(parameter) in taken:
                raise UsageError(
                    f"another DistributedOptimizer updates '{self.names[id(parameter)]}' on the "
                    "servers.\n  Call its close() first."
                )

    def add(self, strategy: Strategy) -> None:
        self.strategies.append(strategy)
        self.route_gradients()

    def remove(self, strategy: Strategy) -> None:
        self.strategies.remove(strategy)
        check = self._check
        if not self.strategies:
            self._check = self._unserved = self.gradients = None
        self.route_gradients()
        if not self.strategies and check is not None:
            check.finish()

    def route_gradients(self) -> None:
        """After any change to the optimizers or to their groups."""
        while self._hooks:
            self._hooks.pop().remove()
        if not self.strategies:
            return
        owners = {id(p): strategy for strategy in self.strategies for p in strategy.parameters()}
        served = owners if self.strategies[0].on_servers else {}
        self._keep_equal([each for each in self._parameters if id(each[1]) not in served])
        for _, parameter in filter(_may_have_gradient, self._parameters):
            if id(parameter) in served or self.gradients is not None:
                taker = owners.get(id(parameter)) or self.gradients
                assert taker is not None
                self._hooks.append(on_gradient(parameter, partial(self._pass, taker.on_gradient)))

    @untraced
    def before_update(self, strategy: Strategy, is_last: bool) -> None:
        """The gradients are complete. Unless it `is_last`, the step may run its closure again."""
        self.job.members.require_all_ranks()
        if self.gradients is not None and not (strategy.on_servers and self.gradients.are_frozen()):
            self.gradients.before_update(strategy)
        if is_last and self._buffers is not None:
            self._buffers.start()

    def after_step(self, strategy: Strategy) -> None:
        self.within_no_sync_of_ddp = False
        if self.gradients is not None:
            self.gradients.after_step(strategy, others_may_follow=len(self.strategies) > 1)
        if self._buffers is not None:
            self._buffers.finish()
        if self._check is not None and not self.job.store.is_async:
            self._check.after_step()

    def _keep_equal(self, unserved: list[tuple[str, nn.Parameter]]) -> None:
        if self._unserved == (names := [name for name, _ in unserved]):
            return
        self._unserved = names
        sync = not self.job.store.is_async
        averaged = list(filter(_may_have_gradient, unserved))
        shares = sync and averaged and self.job.members.count > 1
        self.gradients = Gradients(self.job, averaged) if shares else None
        if self._check is not None:
            self._check.close()
        self._check = ReplicaCheck(self.job, unserved, enforces=sync)

    def _pass(self, take: Callable[[nn.Parameter, bool], None], parameter: nn.Parameter) -> None:
        take(parameter, self.within_no_sync or self.within_no_sync_of_ddp)


def _may_have_gradient(named: tuple[str, nn.Parameter]) -> bool:
    _, parameter = named
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    return differentiable and parameter.numel() > 0 and not parameter.is_inference()
