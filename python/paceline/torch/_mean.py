"""The mean of a bucket of gradients over the workers."""

from collections.abc import Mapping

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
        self, store: KVStore, keys: Mapping[str, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Collective. `keys` are the new names and positive sizes of its parts, in their order."""
        self._store = store
        self._keys = dict(keys)
        self._count = sum(keys.values())
        self._dtype = dtype
        self._device = device
        self._ticket: Ticket | None = None
        store.init_keys(
            [KeyInit(name, np.zeros(n, np.float32), saved=False) for name, n in keys.items()]
        )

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
        sizes = list(self._keys.values())
        parts = zip(self._keys, values.split(sizes), out.split(sizes), strict=True)
        self._ticket = self._store.exchange(
            [PushPull(*part, priority, reduction="mean", optimizer=rule) for part in parts]
        )

    def wait(self) -> None:
        """Collective. Later work on the current stream sees the mean."""
        ticket, self._ticket = self._ticket, None
        assert ticket is not None
        wait(ticket, self._device)
