"""What --local-steps cannot be given to. Paceline would otherwise only observe such a script."""

from collections.abc import Mapping
from typing import NoReturn

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline._membership import worker_has_joined
from paceline.kvstore import UsageError, current
from paceline.torch._attach import _private, reasons
from paceline.torch._packet import is_plain
from paceline.torch._private import exchanges_under_no_sync, is_within_join
from paceline.torch._streams import is_capturing
from paceline.torch._wrappers import hooks_that_do_more

# They exchange weights themselves, within step().
_OPTIMIZERS = ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer")


def check_wrapper(ddp: DistributedDataParallel, variables: Mapping[str, str]) -> None:
    """At its first training pass."""
    if current() is None and worker_has_joined():
        _refuse("the job has ended with an earlier script of these workers")
    group = ddp.process_group
    if group.size() != int(variables["WORLD_SIZE"]):
        _refuse("the script's DDP has a process group of its own")
    if not _private.has_reducer(ddp) or exchanges_under_no_sync(ddp):
        _refuse("the script's DDP reduces in compiled code, or delays that")
    if not all(map(is_plain, _private.reduced_parameters(ddp).values())):
        _refuse("the script shards its model")


def check_pass(ddp: DistributedDataParallel) -> None:
    if hooks_that_do_more(ddp) or _private.was_made_with_hook(ddp):
        _refuse(reasons.OWN_HOOK.text)
    if is_within_join(ddp):
        _refuse("the script uses Join, with which the ranks meet at every step")
    if is_capturing():
        _refuse("the script captures its steps in a CUDA graph, where they cannot be counted")


def check_optimizer(optimizer: Optimizer, expects_wrapper: bool) -> None:
    """At its first step. `expects_wrapper`: the script has no other way to local steps."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _OPTIMIZERS:
            _refuse(f"the script uses {kind.__name__}, which exchanges weights itself")
    if expects_wrapper and dist.is_initialized() and dist.get_world_size() > 1:
        _refuse(reasons.for_optimizer(optimizer).text)


def _refuse(reason: str) -> NoReturn:
    raise UsageError(
        f"--local-steps cannot be used, because {reason}.\n  It needs plain "
        "DistributedDataParallel over all workers, or DistributedOptimizer. Change that, or leave "
        "the option out."
    )
