"""A worker's own tensors, as the C++ side reads and changes them: in runs of float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from paceline.torch._layout import Layout


class OwnTensor:
    """`find` gives the tensor, which a module may replace or move to another device.

    Writes go through `.data`, so a graph that has saved the tensor stays usable.
    """

    def __init__(self, name: str, find: Callable[[], torch.Tensor], is_averaged: bool) -> None:
        self.name = name
        self.find = find
        self.is_averaged = is_averaged
        self.layout = Layout(tensor := find())
        # What a 16-bit type has rounded off a merge. Without it, small corrections would be lost,
        # and the rounding would pass for this worker's progress.
        self.remainder: torch.Tensor | None = None
        if tensor.element_size() < 4:
            self.remainder = torch.zeros(self.layout.count, dtype=torch.float32, device="cpu")

    def read(self, offset: int, values: torch.Tensor) -> None:
        run = slice(offset, offset + len(values))
        with self._flat(writes=False) as flat:
            values.copy_(flat[run])
        if self.remainder is not None:
            values += self.remainder[run]

    def merge(self, offset: int, values: torch.Tensor, keep: float = 0) -> None:
        """own = keep * own + values."""
        run = slice(offset, offset + len(values))
        if keep != 0 and self.find().dtype != torch.float32:
            self.read(offset, own := torch.empty_like(values))
            values, keep = own.mul_(keep).add_(values), 0
        with self._flat(writes=True) as flat:
            if keep == 0:
                flat[run] = values
            else:
                (flat[run] if keep == 1 else flat[run].mul_(keep)).add_(values.to(flat.device))
        if self.remainder is not None:
            torch.sub(values, values.to(self.find().dtype), out=self.remainder[run])

    def equals(self, values: torch.Tensor) -> bool:
        """As far as its type can tell."""
        with self._flat(writes=False) as flat:
            return torch.equal(flat, values.to(self.find().dtype).to(flat))

    @contextmanager
    def _flat(self, writes: bool) -> Iterator[torch.Tensor]:
        """In the key's order, which is that of the tensor's memory unless that has changed."""
        tensor = self.find().data
        # A buffer may have been made in that mode, and can then be changed only in it.
        with torch.inference_mode():
            if self.layout.matches(tensor):
                yield tensor.as_strided((self.layout.count,), (1,))
                return
            yield (flat := self.layout.flat(tensor))
            if writes:
                tensor.copy_(self.layout.shaped(flat))


class OwnWeights:
    """What `_native.LocalSteps` calls."""

    def __init__(self, tensors: list[OwnTensor]) -> None:
        self._tensors = tensors

    def read(self, tensor: int, offset: int, memory: memoryview) -> None:
        self._tensors[tensor].read(offset, torch.frombuffer(memory, dtype=torch.float32))

    def merge(self, tensor: int, offset: int, memory: memoryview, keep: float) -> None:
        self._tensors[tensor].merge(offset, torch.frombuffer(memory, dtype=torch.float32), keep)
