"""The mean of a bucket of gradients over the workers."""

import numpy as np
import torch

from paceline.kvstore import KeyInit, KVStore, Optimizer, PushPull, Ticket
from paceline.torch._waiting import wait


class Mean:
    """Of a flat tensor of float32, float16 or bfloat16, on a CPU or a CUDA device.

    All workers start their means in the same order, and wait for them in the same order, since a
    host's workers may first reduce among themselves with torch.distributed. For one thread at a
    time. The servers hold one float32 for each element, which is no part of the model file.
    """

    def __init__(
        self, store: KVStore, name: str, count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Collective. `name` is one that no key has, and `count` is positive."""
        self._store = store
        self._name = name
        self._count = count
        self._dtype = dtype
        self._device = device
        self._ticket: Ticket | None = None
        store.init_keys([KeyInit(name, np.zeros(count, np.float32), saved=False)])

    def allocate(self) -> torch.Tensor:
        """A zeroed tensor for `start`. Float32 on a CPU is then exchanged without a copy.

        Such memory lasts as long as the store.
        """
        if self._device.type == "cpu" and self._dtype == torch.float32:
            return torch.from_numpy(self._store.allocate(self._count))
        return torch.zeros(self._count, dtype=self._dtype, device=self._device)

    def start(
        self,
        values: torch.Tensor,
        out: torch.Tensor,
        *,
        priority: int = 0,
        factor: float = 1.0,
        loss_is_scaled: bool = False,
    ) -> None:
        """Collective. After `wait`, `out` is `factor` times the mean over the workers present.

        `out` may be `values`, which are lost in any case. Both are taken after the work on the
        current stream, and must stay untouched until `wait` returns. NaN and infinity pass. A value
        too large for the wire type fails the job, or with `loss_is_scaled` becomes infinite.
        """
        rule = Optimizer("assign", rescale=factor, skips_overflow=loss_is_scaled)
        self._ticket = self._store.exchange(
            PushPull(self._name, values, out, priority, reduction="mean", optimizer=rule)
        )

    def wait(self) -> None:
        """Collective. Later work on the current stream sees the mean."""
        ticket, self._ticket = self._ticket, None
        assert ticket is not None
        wait(ticket, self._device)
