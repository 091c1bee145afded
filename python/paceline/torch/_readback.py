"""Brings a tensor from a GPU to the host without waiting for the work that is queued after it."""

import torch

from paceline.torch._streams import record_event


class Readback:
    """The values of a tensor, as of this point in the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A copy to pageable memory would wait for the stream.
        pinned = tensor.is_cuda
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
        self._host.copy_(tensor.detach(), non_blocking=pinned)
        self._copied = record_event(tensor.device)

    def is_ready(self) -> bool:
        return bool(self._copied.query())

    def wait(self) -> torch.Tensor:
        """Until the stream has reached that point."""
        self._copied.synchronize()
        return self._host

    def __float__(self) -> float:
        return float(self.wait())
