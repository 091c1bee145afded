"""Sets up torchft's DiLoCo, with one replica group for each worker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torchft.local_sgd import DiLoCo

OUTER_LR, OUTER_MOMENTUM = 0.7, 0.9


@contextmanager
def diloco(
    fragments: Sequence[nn.Module],
    optimizer: torch.optim.Optimizer,
    *,
    period: int,
    delay: int,
    workers: int,
    lighthouse: str,
    address: str,
    name: str,
) -> Iterator[None]:
    """Within it, the optimizer's steps are local ones. All workers begin with equal weights."""
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=120)),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=workers,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=name,
        hostname=address,
        init_sync=False,
    )
    outer: list[torch.optim.Optimizer] = [
        torch.optim.SGD(each.parameters(), OUTER_LR, OUTER_MOMENTUM, nesterov=True)
        for each in fragments
    ]
    with DiLoCo(
        manager,
        list(fragments),
        optimizer,
        outer,
        sync_every=period,
        use_bucketization=True,
        bucket_cap_mb=sum(p.nbytes for each in fragments for p in each.parameters()) // 2**20 + 1,
        fragment_sync_delay=delay,
        fragment_update_alpha=0.5 if delay else 0,
    ):
        yield
    if manager.num_participants() != workers or manager.errored():
        raise RuntimeError(f"torchft did not train on all workers: {manager.errored()}")
    manager.shutdown(wait=False)
