"""Why Paceline would leave a script's gradients to its own back end."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline.torch._attach import _private
from paceline.torch._host_group import backend_for
from paceline.torch._packet import type_name


@dataclass(frozen=True)
class Reason:
    text: str  # follows "because"
    unseen: str = ""  # waits that may then pass for computing, in the verdict's words

    @property
    def is_plain_ddp(self) -> bool:
        """All ranks make every pass, and their replicas should stay equal."""
        return not self.unseen


OWN_HOOK = Reason("the script has a communication hook of its own", "the script's hook")


def for_optimizer(optimizer: torch.optim.Optimizer) -> Reason:
    """For a script whose steps have no pass of DDP's reducer."""
    kinds = {
        type(parameter).__name__ if not hasattr(parameter, "_fsdp_flattened") else "FlatParameter"
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    if "FlatParameter" in kinds:
        return Reason("the script uses FSDP", "FSDP's collectives")
    if "DTensor" in kinds:
        return Reason("the script shards its model, as FSDP does", "the shards' collectives")
    if dist.get_world_size() == 1:
        return Reason("the job has one worker")
    return Reason(
        "the script trains with no DDP wrapper that it could attach to", "the script's collectives"
    )


def for_wrapper(
    ddp: DistributedDataParallel, has_hook: bool, variables: Mapping[str, str]
) -> Reason | None:
    """None if the exchange suits. All ranks come to the same answer, without asking each other."""
    workers = int(variables["WORLD_SIZE"])
    parameters = _private.reduced_parameters(ddp).values()
    if has_hook:
        return OWN_HOOK
    if ddp.process_group is not dist.group.WORLD or ddp.process_group.size() != workers:
        return Reason("the script's DDP has a process group of its own", "the other collectives")
    if variables.get("PACELINE_OBSERVE") == "1":
        return Reason("--observe was given")
    if workers == 1:
        return Reason("the job has one worker")
    devices = {parameter.device for parameter in parameters}
    if len(devices) != 1 or not {device.type for device in devices} <= {"cpu", "cuda"}:
        return Reason("the model is not on the CPU or on one CUDA device")
    one_host = variables.get("LOCAL_WORLD_SIZE") == str(workers)
    if one_host and backend_for(devices.pop()) == "nccl":
        return Reason("all workers are on one host, where NCCL is faster")
    if _private.may_skip_buckets(ddp):
        return Reason("the script's DDP skips the buckets of unused parameters")
    # A wider type would be rounded, and a narrower one would travel in twice its bytes.
    wire = variables.get("PACELINE_WIRE_DTYPE", "float32")
    types = set(map(type_name, parameters))
    if others := sorted(types - {"float32", wire}):
        return Reason(f"the model has {others[0]} gradients, and --wire-dtype is {wire}")
    return None
