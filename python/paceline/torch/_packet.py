"""Moves tensors as bytes: bit for bit, whatever their type, strides, alignment and lazy signs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from paceline.kvstore import KVStore
from paceline.torch._private import copy_many
from paceline.torch._readback import Readback

_ALIGNMENT = 16  # bytes of the largest element
_PACKET_BYTES = 32 << 20
_USUAL_TYPES = {torch.float32, torch.float16, torch.bfloat16, torch.int64}
_CPU = torch.device("cpu")


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Form":
        return Form(tensor.shape, tensor.dtype)

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is just an array in memory, as sparse and quantized tensors are not."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


class Packet:
    """Room on a device for tensors of these forms, one after another and each row-major."""

    def __init__(self, forms: Sequence[Form], device: torch.device = _CPU) -> None:
        spans = [-(-form.size // _ALIGNMENT) * _ALIGNMENT for form in forms]
        self._bytes = torch.zeros(sum(spans), dtype=torch.uint8, device=device)
        self._views = [
            piece[: form.size].view(form.dtype).view(form.shape)
            for piece, form in zip(self._bytes.split(spans), forms, strict=True)
        ]

    def pack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns their bytes on the host, which last until the next call."""
        _copy(zip(self._views, tensors, strict=True))
        return self._bytes if self._bytes.is_cpu else Readback(self._bytes).wait()

    def room(self, extra: int = 0) -> torch.Tensor:
        """New memory on the host, for bytes to `unpack`."""
        size, pinned = len(self._bytes) + extra, self._bytes.is_cuda
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def unpack(self, received: torch.Tensor, tensors: Sequence[torch.Tensor | None]) -> None:
        with torch.inference_mode():
            self._bytes.copy_(received, non_blocking=True)
        # Through .data, a graph that has saved the tensor stays usable.
        pairs = zip(tensors, self._views, strict=True)
        _copy((tensor.data, view) for tensor, view in pairs if tensor is not None)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    form = Form.of(tensor)
    return Packet([form]).pack([tensor])[: form.size]


def broadcast(store: KVStore, name: str, tensors: Iterable[torch.Tensor]) -> None:
    """Collective. Gives them the values of the first member's, and leaves none on the servers."""
    for group in in_groups(tensors):
        packet = Packet([Form.of(tensor) for tensor in group])
        values = packet.pack(group) if store.place == 0 else packet.room()
        store.broadcast_bytes(name, values).wait()
        if store.place != 0:
            packet.unpack(values, group)


def in_groups(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    group: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        group.append(tensor)
        size += tensor.nbytes
        if size >= _PACKET_BYTES:
            yield group
            group, size = [], 0
    if size > 0:
        yield group


def _copy(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair is a target and its source."""
    by_type: defaultdict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]]
    by_type = defaultdict(lambda: ([], []))
    # A buffer may have been made in that mode, and can then be changed only in it.
    with torch.inference_mode():
        for target, source in pairs:
            if 0 in target.stride():  # expanded, so that one element stands for a whole axis
                first = tuple(slice(None if stride else 1) for stride in target.stride())
                target, source = target[first], source[first]
            if target.dtype in _USUAL_TYPES and not (target.is_neg() or source.is_neg()):
                by_type[target.dtype][0].append(target)
                by_type[target.dtype][1].append(source)
            else:
                target.copy_(source)
        for targets, sources in by_type.values():
            copy_many(targets, sources)
