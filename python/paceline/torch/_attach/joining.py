"""Takes the ranks of a script into the job together, or none of them.

Joining blocks until all have. So the ranks first agree, through the store of their own process
group, that all are about to: some may never train, or lack the package.
"""

import json
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from paceline._membership import worker_has_joined
from paceline._torch_ranks import Ranks
from paceline.kvstore import KVStore
from paceline.torch._attach.reasons import Reason
from paceline.torch._job import Job
from paceline.torch.local_steps import LocalSteps

_APART = b"apart"
_PHRASES = {
    "async": '`DistributedOptimizer` in place of DDP, on a store of type `"dist_async"`',
    "balance": "`DistributedOptimizer`, and `paceline.torch.DataLoader(..., balance=True)`",
    "wire-dtype": "`--wire-dtype bfloat16`",
}


def describe_plain_script(
    store: KVStore,
    settings: Mapping[str, object],
    phrases: Mapping[str, str],
    local_steps: LocalSteps | None = None,
) -> Job:
    """Collective, once the ranks have joined."""
    job = Job.of(store, settings, {**_PHRASES, **phrases}, local_steps)
    job.object_to(
        "Paceline takes no checkpoints of plain DDP, which cannot lose a worker either",
        "Use DistributedOptimizer with a tracked paceline.torch.DataLoader. Or leave that "
        "option out, call\n  torch.save in the script, and use --max-restarts.",
        harm=None,
    )
    return job


def agree(
    occasion: str, reason: Reason | None, seconds: float, variables: Mapping[str, str]
) -> tuple[bool, Reason | None]:
    """Whether all ranks have come here within `seconds`, and the `reason` of one of them.

    All that call get the same answer. Each may call once for an `occasion`.
    """
    workers = int(variables["WORLD_SIZE"])
    if not dist.is_initialized() or dist.get_world_size() != workers:
        return False, None
    shared = Ranks(dist.get_rank(), workers, has_group=True).open_store()
    key = f"paceline/{variables.get('TORCHELASTIC_RESTART_COUNT')}/{occasion}"
    try:
        if worker_has_joined():
            _give_up(shared, key, "the job has ended with an earlier script of these workers")
        elif shared.add(f"{key}/arrived", 1) == workers:
            shared.compare_set(key, "", json.dumps(reason and asdict(reason)))
        deadline, pause = time.monotonic() + seconds, 0.001
        while not shared.check([key]):
            if time.monotonic() > deadline:
                _give_up(shared, key, f"not all workers took a step within {seconds:g} s")
            time.sleep(pause := min(2 * pause, 0.05))
        decision = shared.get(key)
    except RuntimeError:
        return False, None  # the rank that held the store has ended
    if decision == _APART:
        return False, None
    fields = json.loads(decision)
    return True, fields and Reason(**fields)


def _give_up(shared: Any, key: str, problem: str) -> None:
    if shared.compare_set(key, "", _APART.decode()) == _APART and shared.add(f"{key}/told", 1) == 1:
        print(
            f"warning: {problem}.\n  The script runs as under torchrun, and these steps are not "
            "counted.",
            file=sys.stderr,
        )
