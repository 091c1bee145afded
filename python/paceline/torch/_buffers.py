"""Gives every worker the buffers of worker 0, such as batch norm's running statistics."""

import torch
from torch import nn

from paceline.kvstore import KVStore, Ticket, UsageError
from paceline.torch._keys import KeyNames, Sum
from paceline.torch._waiting import wait


class Buffers:
    """Those in the model's `state_dict` travel as one key, bit for bit whatever their types."""

    def __init__(self, store: KVStore, names: KeyNames, model: nn.Module) -> None:
        self._sends = store.rank == 0
        # A module may replace a buffer, so each is looked up when it is needed.
        self._places = [
            (f"{path}.{name}".lstrip("."), module, name, _size(buffer))
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and store.num_workers > 1
        ]
        # Each starts on a multiple of the largest element, so that it can be viewed in place.
        self._spans = [-(-size // 16) * 16 for *_, size in self._places]
        self._count = sum(self._spans) // 2
        self._sum = Sum(store, names.take("buffers"), self._count) if self._count > 0 else None
        self._under_way: tuple[Ticket, torch.Tensor] | None = None

    def start(self) -> None:
        """Collective."""
        if self._sum is None:
            return
        buffers = self._find()
        device = buffers[0].device
        if self._sends:
            packed = torch.zeros(2 * self._count, dtype=torch.uint8, device=device)
            torch._foreach_copy_(self._views(packed, buffers), buffers)
            # Two bytes make a small whole number, which float32 arithmetic leaves as it is.
            numbers = packed.view(torch.int16).float()
        else:
            numbers = torch.empty(self._count, dtype=torch.float32, device=device)
        self._under_way = self._sum.start(numbers, contributes=self._sends), numbers

    def finish(self) -> None:
        if self._under_way is None:
            return
        (ticket, numbers), self._under_way = self._under_way, None
        wait(ticket, numbers.device)
        if not self._sends:
            buffers = self._find()
            packed = numbers.to(torch.int16).view(torch.uint8)
            torch._foreach_copy_(buffers, self._views(packed, buffers))

    def _find(self) -> list[torch.Tensor]:
        buffers = []
        for path, module, name, size in self._places:
            buffer = module._buffers.get(name)
            if buffer is None or _size(buffer) != size:
                raise UsageError(
                    f"buffer '{path}' has changed its size or type since the DistributedOptimizer "
                    "was made.\n  Make that last, or pass broadcast_buffers=False."
                )
            # Through .data, a graph that has saved the buffer stays usable.
            buffers.append(buffer.data)
        return buffers

    def _views(self, packed: torch.Tensor, buffers: list[torch.Tensor]) -> list[torch.Tensor]:
        return [
            piece[: _size(buffer)].view(buffer.dtype).view(buffer.shape)
            for piece, buffer in zip(packed.split(self._spans), buffers, strict=True)
        ]


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
