"""All that is used of the private names of DistributedDataParallel and of its process group."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch._C import _distributed_c10d
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from paceline.torch._backward import untraced

GradBucket: TypeAlias = _distributed_c10d.GradBucket
Hook = Callable[[Any, GradBucket], "torch.futures.Future[torch.Tensor]"]


class Listener(Protocol):
    def between_passes(self) -> None:
        """No collective of the next forward and backward has begun, also on a rank under Join."""

    def on_forward(self, ddp: DistributedDataParallel, inputs: Any, keywords: Any) -> None:
        """DDP has chosen its buckets, and has registered any hook of its own."""

    def on_buffers(self, ddp: DistributedDataParallel, broadcast: Callable[[], None]) -> None:
        """Must call `broadcast`, by which a forward pass gets the first rank's buffers."""

    def shadow(self, ddp: DistributedDataParallel, backward: Callable[[], None]) -> None:
        """Must call `backward`, by which a rank that is out of inputs gives zeros under Join."""

    def takes_hook(self, reducer: object, state: object, hook: Hook) -> bool:
        """The script registers a hook. Unless this returns True, the reducer gets it."""


def listen(listener: Listener) -> None:
    """For all wrappers, from now on. Raises AttributeError if this PyTorch lacks a name."""
    wrapper: Any = DistributedDataParallel
    c10d: Any = dist
    join: Any = Join
    pre_forward, match_backward = wrapper._pre_forward, wrapper._match_all_reduce_for_bwd_pass
    sync_buffers = wrapper._sync_buffers
    count_active, register_builtin = join._get_num_nonjoined_procs, c10d._register_builtin_comm_hook
    builtin_hooks = {
        c10d.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
        c10d.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
    }

    # torch.compile skips DDP's own code, and would trace this in its place.
    @untraced
    def before_forward(ddp: DistributedDataParallel, /, *inputs: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            listener.between_passes()
        prepared = pre_forward(ddp, *inputs, **keywords)
        listener.on_forward(ddp, inputs, keywords)
        return prepared

    def before_count(context: Join) -> Any:
        listener.between_passes()
        return count_active(context)

    def on_hook(reducer: object, state: object, comm_hook: Hook) -> None:
        if not listener.takes_hook(reducer, state, comm_hook):
            _register(reducer, state, comm_hook)

    def on_builtin_hook(reducer: object, comm_hook_type: Any) -> None:
        if not listener.takes_hook(reducer, None, builtin_hooks[comm_hook_type]):
            register_builtin(reducer, comm_hook_type)

    wrapper._pre_forward = before_forward
    wrapper._sync_buffers = untraced(
        lambda ddp: listener.on_buffers(ddp, functools.partial(sync_buffers, ddp))
    )
    wrapper._match_all_reduce_for_bwd_pass = lambda ddp: listener.shadow(
        ddp, functools.partial(match_backward, ddp)
    )
    join._get_num_nonjoined_procs = before_count
    c10d._register_comm_hook, c10d._register_builtin_comm_hook = on_hook, on_builtin_hook


_register: Any = _distributed_c10d._register_comm_hook


def register_hook(ddp: DistributedDataParallel, hook: Hook) -> None:
    """As `register_comm_hook`, which would also put the hook into the wrapper's pickle."""
    _register(ddp.reducer, None, hook)


def has_reducer(ddp: DistributedDataParallel) -> bool:
    """Otherwise torch.compile traces the reduction, or all of it is delayed."""
    return hasattr(ddp, "reducer") and not getattr(ddp, "_use_python_reducer", False)


def was_made_with_hook(ddp: DistributedDataParallel) -> bool:
    return getattr(ddp, "mixed_precision", None) is not None


def reduced_parameters(ddp: DistributedDataParallel) -> dict[str, nn.Parameter]:
    return {
        name: parameter
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    }


def shares_buffers(ddp: DistributedDataParallel) -> bool:
    """Whether it would give every rank all of the first one's buffers."""
    names = (name for name, _ in ddp.module.named_buffers())
    return bool(ddp.broadcast_buffers) and ddp.parameters_to_ignore.isdisjoint(names)


def may_skip_buckets(ddp: DistributedDataParallel) -> bool:
    return bool(getattr(ddp, "skip_all_reduce_unused_params", False))


def divides_by_active_ranks(ddp: DistributedDataParallel) -> bool:
    config = ddp._join_config
    return bool(
        config.enable and config.is_first_joinable and not ddp._divide_by_initial_world_size
    )


def share_broadcasts(
    send: Callable[[Any, Sequence[torch.Tensor], int], Sequence[torch.Tensor]],
) -> None:
    """`send` gets the group, tensors and root of DDP's broadcasts, and returns what it leaves."""
    c10d: Any = dist
    original = c10d._broadcast_coalesced

    def broadcast(process_group: Any, tensors: Any, buffer_size: int, src: int = 0) -> None:
        if left := send(process_group, tensors, src):
            original(process_group, left, buffer_size, src)

    c10d._broadcast_coalesced = broadcast
