"""This process's place among those of torchrun, mp.spawn and the like, and a way to reach them."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from paceline import _native

if TYPE_CHECKING:
    from torch.distributed import Store

# As long as init_process_group waits.
TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    has_group: bool  # torch.distributed is initialised

    def open_store(self) -> "Store":
        """torch.distributed's own. If it has none yet, rank 0 serves one while it holds this."""
        if not self.has_group and not os.environ.get("MASTER_ADDR"):
            raise _native.UsageError(
                f"WORLD_SIZE is {self.size}, and MASTER_ADDR is not set, so the workers cannot find"
                " each other.\n  Start them with torchrun, paceline run or paceline launch."
            )
        try:
            import torch.distributed as dist
        except ImportError:
            raise _native.UsageError(
                f"WORLD_SIZE is {self.size}, and without a launcher the workers meet through"
                " PyTorch, which is not installed.\n  Start them with paceline run."
            ) from None
        if self.has_group:
            # Private. A collective in its place would bind NCCL to a device before the script does.
            store: Store = dist.distributed_c10d._get_default_store()
            return store
        served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        # With no world size, it does not count among the workers that init_process_group awaits.
        return dist.TCPStore(
            os.environ["MASTER_ADDR"],
            _number("MASTER_PORT") or 29500,
            is_master=self.rank == 0 and not served,
            timeout=TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )


def find() -> Ranks | None:
    """None unless there are several. It does not import PyTorch."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return Ranks(dist.get_rank(), dist.get_world_size(), has_group=True)
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank is None or size is None or size < 2:
        return None
    return Ranks(rank, size, has_group=False)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
