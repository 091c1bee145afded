"""One model, of which every worker has a copy."""

from collections.abc import Callable, Container, Iterable
from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline.kvstore import UsageError
from paceline.torch._average.gradients import Gradients, Named
from paceline.torch._backward import on_gradient, require_trainable, untraced
from paceline.torch._buffers import Buffers
from paceline.torch._digest import ReplicaCheck
from paceline.torch._job import Job
from paceline.torch._local.shared_model import SharedModel
from paceline.torch._packet import broadcast, is_plain
from paceline.torch._sparse.rows import sparse_weights
from paceline.torch._strategy import Strategy
from paceline.torch._tables.table import tables_among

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


def require_known(parameters: Iterable[torch.Tensor], known: Container[int]) -> None:
    """Raises unless all of an optimizer's parameters are among those with these ids."""
    for parameter in parameters:
        if id(parameter) not in known:
            raise UsageError(
                f"the optimizer has a tensor of shape {tuple(parameter.shape)} that was no "
                "parameter of the model when the DistributedOptimizer was made.\n  Pass a model "
                "that holds all of them, such as a torch.nn.ModuleList. If the model has gained "
                "some, close() the DistributedOptimizer and make another."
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
        self.parameters = [(prefix + name, each) for name, each in model.named_parameters()]
        self.names = {id(parameter): name for name, parameter in self.parameters}
        self.strategies: list[Strategy] = []  # of its open optimizers
        self.gradients: Gradients | None = None  # if there are any to average
        self.shared: SharedModel | None = None  # with local steps
        self.within_no_sync = False
        # Whether the latest training forward in this step was within DDP's: of a parameter's own
        # wrapper, by its id, and under None of any wrapper.
        self.within_no_sync_of_ddp: dict[int | None, bool] = {}
        self._buffers: Buffers | None = None
        self._check: ReplicaCheck | None = None
        self._averaged: list[str] = []  # what `gradients` was made for
        self._compared: list[str] = []  # and `_check`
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
        if not job.members.are_several:
            return
        if not self.strategies:
            self._buffers = None
        if not self.strategies and not job.members.is_outside:
            facts = [f"'{n}' of {p.dtype} and shape {tuple(p.shape)}" for n, p in self.parameters]
            job.members.require_alike("weights", facts)
            # With local steps, those that are trained come with their keys.
            sent = (p for _, p in self.parameters if not (job.local_steps and p.requires_grad))
            broadcast(job.store, "weights", filter(is_plain, sent))
        if sends_buffers and self._buffers is None and job.local_steps is None:
            buffers = Buffers(job, self.model)
            self._buffers = None if job.store.is_async else buffers

    @property
    def shares_buffers(self) -> bool:
        return self._buffers is not None

    def welcome_joiners(self) -> None:
        """On all workers, once the joiners have the others' state."""
        if self._buffers is not None:
            self._buffers.start_afresh()
        if self.shared is not None:
            self.shared.welcome_joiners()
        if self._check is not None:
            self._check.start_afresh(self.job.names.take("digest"))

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
        self.route_gradients()
        if not self.strategies and self._check is not None:
            check, self._check, self._compared = self._check, None, []
            check.finish()

    def route_gradients(self) -> None:
        """After any change to the optimizers or to their groups."""
        while self._hooks:
            self._hooks.pop().remove()
        if not self.strategies or self.shared is not None:
            self._average([])
            return
        owners = {id(p): strategy for strategy in self.strategies for p in strategy.parameters()}
        served = owners if self.strategies[0].on_servers else {}
        differentiable = list(filter(_may_have_gradient, self.parameters))
        self._average([each for each in differentiable if id(each[1]) not in served])
        self._compare([(n, p) for n, p in self.parameters if p.numel() and not self._is_served(p)])
        for _, parameter in differentiable:
            if id(parameter) in served or self.gradients is not None:
                taker = owners.get(id(parameter)) or self.gradients
                assert taker is not None
                self._hooks.append(on_gradient(parameter, partial(self._pass, taker.on_gradient)))
        if self.job.members.are_several and not self.job.store.is_async:
            for table in tables_among(parameter for _, parameter in self.parameters):
                self._hooks.append(on_gradient(table.handle, partial(self._pass, self._join_pass)))

    @untraced
    def before_update(self, strategy: Strategy) -> None:
        """The gradients are complete, unless the step runs its closure again."""
        self.job.members.require_all_ranks()
        require_known(strategy.parameters(), self.names)
        if self.gradients is not None and not (strategy.on_servers and self.gradients.are_frozen()):
            self.gradients.before_update(strategy)
        self.job.passes.end_step()
        # No later, since the update may change them: in a hook, or as views of the weights.
        if self._buffers is not None:
            self._buffers.share()

    def after_step(self, strategy: Strategy) -> None:
        self.within_no_sync_of_ddp = {}
        if self.gradients is not None:
            self.gradients.after_step(strategy, others_may_follow=len(self.strategies) > 1)
        if self._check is not None and not self.job.store.is_async:
            self._check.after_step()

    def _is_served(self, parameter: nn.Parameter) -> bool:
        return any(strategy.serves(parameter) for strategy in self.strategies)

    def _average(self, parameters: list[Named]) -> None:
        if self._averaged == (names := [name for name, _ in parameters]):
            return
        self._averaged = names
        if self.gradients is not None:
            self.gradients.close()
        shares = parameters and self.job.members.are_several and not self.job.store.is_async
        self.gradients = Gradients(self.job, parameters) if shares else None

    def _compare(self, parameters: list[Named]) -> None:
        if self._compared == (names := [name for name, _ in parameters]):
            return
        self._compared = names
        if self._check is not None:
            self._check.close()
        enforces = not self.job.store.is_async
        self._check = ReplicaCheck(self.job, parameters, self._sparse_weights, enforces)

    def _sparse_weights(self) -> set[int]:
        seen = () if self.gradients is None else self.gradients.sparse.expected
        return sparse_weights(self.model).union(seen)

    def _join_pass(self, handle: nn.Parameter, accumulates: bool) -> None:
        """A pass that reaches only tables must meet those of other workers, which reach more."""
        if accumulates:
            return
        for strategy in self.strategies:
            strategy.join_pass(handle.device)
        if self.gradients is not None and not self.gradients.are_frozen():
            self.gradients.join_pass(handle.device)

    def _pass(self, take: Callable[[nn.Parameter, bool], None], parameter: nn.Parameter) -> None:
        of_ddp = self.within_no_sync_of_ddp
        take(parameter, self.within_no_sync or of_ddp.get(id(parameter), of_ddp.get(None, False)))


def _may_have_gradient(named: Named) -> bool:
    _, parameter = named
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    return differentiable and parameter.numel() > 0 and not parameter.is_inference()
