"""Mutes DDP around a model that has a DistributedOptimizer, so that gradients travel once.

Trainer, Accelerate and Lightning add that wrapper themselves, before or after the optimizer.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from paceline.kvstore import UsageError
from paceline.torch import _private
from paceline.torch._backward import untraced
from paceline.torch._replica import Replica, replicas

# While all of these are False, a forward pass prepares no exchange of gradients or buffers.
_SWITCHES = (
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "find_unused_parameters",
    "static_graph",
)
# These only approach the mean that takes their place.
_HOOKS_THAT_AVERAGE = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
    powerSGD_hook.powerSGD_hook,
    powerSGD_hook.batched_powerSGD_hook,
)


class _Seen(NamedTuple):
    active: list[Replica]  # those that had an optimizer when a wrapper was last seen
    within: list[Replica]  # those of them that it wraps
    parameters: set[int]  # the ids of its own


_seen: weakref.WeakKeyDictionary[DistributedDataParallel, _Seen] = weakref.WeakKeyDictionary()
_takers: list[Callable[[DistributedDataParallel, Any], bool]] = []


def is_muted(wrapper: DistributedDataParallel) -> bool:
    return bool(replicas and _look_into(wrapper).within)


def take_over(before_forward: Callable[[DistributedDataParallel, Any], bool]) -> None:
    """It gets each other wrapper and its inputs, and says whether to mute that pass."""
    _takers.append(before_forward)
    watch_wrappers()


def hooks_that_do_more(wrapper: DistributedDataParallel) -> list[Callable[..., Any]]:
    """Than to average the gradients."""
    return [h for h in _private.communication_hooks(wrapper) if h not in _HOOKS_THAT_AVERAGE]


@functools.cache
def watch_wrappers() -> None:
    """It covers those that exist already."""
    forward: Callable[..., Any] = DistributedDataParallel.forward

    @functools.wraps(forward)
    def muting_forward(wrapper: DistributedDataParallel, /, *inputs: Any, **keywords: Any) -> Any:
        before = _mute(wrapper, (inputs, keywords))
        try:
            return forward(wrapper, *inputs, **keywords)
        finally:
            vars(wrapper).update(before)

    replacement: Any = untraced(muting_forward, recursive=False)
    DistributedDataParallel.forward = replacement  # type: ignore[method-assign]


@untraced
def _mute(wrapper: DistributedDataParallel, inputs: Any) -> dict[str, object]:
    """Returns the attributes to restore."""
    _, within, parameters = _look_into(wrapper)
    if not within:
        return _switch_off(wrapper) if any(take(wrapper, inputs) for take in _takers) else {}
    if _private.is_within_join(wrapper):
        raise UsageError(
            "Join lets workers take unequally many steps, and DistributedOptimizer does not.\n"
            "  Use the optimizer as it is: Paceline then exchanges the gradients of DDP."
        )
    for replica in within if torch.is_grad_enabled() else ():
        accumulates = not wrapper.require_backward_grad_sync
        replica.within_no_sync_of_ddp |= dict.fromkeys((None, *parameters), accumulates)
    return _switch_off(wrapper)


def _switch_off(wrapper: DistributedDataParallel) -> dict[str, object]:
    before = {name: getattr(wrapper, name) for name in _SWITCHES}
    vars(wrapper).update(dict.fromkeys(_SWITCHES, False))
    return before


@untraced
def _look_into(wrapper: DistributedDataParallel) -> _Seen:
    active = [replica for replica in replicas if replica.strategies]
    if wrapper not in _seen or _seen[wrapper].active != active:
        own = {id(parameter) for parameter in wrapper.parameters()}
        within = [replica for replica in active if not own.isdisjoint(replica.names)]
        if within:
            _require_replaceable(wrapper, within)
        _seen[wrapper] = _Seen(active, within, own)
    return _seen[wrapper]


def _require_replaceable(wrapper: DistributedDataParallel, within: list[Replica]) -> None:
    job = within[0].job
    job.members.require_all_ranks()
    for name, parameter in wrapper.module.named_parameters():
        if parameter.requires_grad and not any(id(parameter) in each.names for each in within):
            raise UsageError(
                f"DistributedOptimizer takes over the exchange from DDP, whose '{name}' is no "
                "parameter of its model.\n  Give it the whole model that DDP wraps."
            )
    if (ranks := wrapper.process_group.size()) != job.members.count:
        raise UsageError(
            f"DDP averages over {ranks} ranks, and DistributedOptimizer over {job.members.count} "
            "workers.\n  Use only one of them."
        )
    if _private.exchanges_under_no_sync(wrapper):
        raise UsageError(
            "DistributedOptimizer cannot take over the exchange from a DDP that has "
            "delay_all_reduce_named_params.\n  Leave that argument out."
        )
    hooks = _private.communication_hooks(wrapper)
    if own := hooks_that_do_more(wrapper):
        raise UsageError(
            "DistributedOptimizer takes over the exchange from DDP, so what the communication hook "
            f"'{getattr(own[0], '__name__', own[0])}' does would be left out.\n"
            "  Remove the hook, or use the optimizer as it is."
        )
    if job.members.is_first and hooks:
        job.store.warn(
            "DistributedOptimizer exchanges the gradients, so DDP's communication hook is not "
            "called. To send fewer bytes, use --wire-dtype."
        )
