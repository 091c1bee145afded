"""Makes a module's output from the rows of a look-up, and the rows' gradient from the output's.

PyTorch's functions work on the distinct rows as on a small table. On a CPU their backward passes
take several times as long as the sum that `_sum_by_row` makes instead, in the usual cases.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from paceline.torch._backward import untraced
from paceline.torch._tables.gradients import Ids
from paceline.torch._tables.look_ups import Found

_Map = Callable[[torch.Tensor], torch.Tensor]


class _OfRows(torch.autograd.Function):
    """A linear function of the rows, given with its transpose. It ties them to their handle."""

    @staticmethod
    def forward(ctx: Any, handle: Any, found: Found, apply: _Map, transpose: _Map) -> torch.Tensor:
        ctx.gradients, ctx.ids, ctx.transpose = handle.table.gradients, found.ids, transpose
        return apply(torch.from_numpy(found.values))

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        ctx.gradients.note(ctx.ids, ctx.transpose(gradient.detach()))
        return gradient.new_empty((0, gradient.shape[1])), None, None, None


_of_rows: Callable[[torch.Tensor, Found, _Map, _Map], torch.Tensor] = _OfRows.apply


def embed(handle: torch.Tensor, found: Found, shape: torch.Size) -> torch.Tensor:
    """The padding row may get a gradient, which is never pushed."""
    positions, count = found.positions, len(found.ids)
    if not _is_usual(handle):
        places = torch.from_numpy(positions.reshape(shape)).to(handle.device)
        return functional.embedding(places, _rows(handle, found))
    output = _of_rows(
        handle,
        found,
        lambda rows: rows.index_select(0, torch.from_numpy(positions)),
        lambda gradient: _sum_by_row(gradient, positions, count),
    )
    return output if len(shape) == 1 else output.view(*shape, output.shape[1])


def pool(
    handle: torch.Tensor,
    found: Found,
    shape: torch.Size,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    mode: str,
    include_last_offset: bool,
) -> torch.Tensor:
    positions, count, padding = found.positions, len(found.ids), found.padding
    is_plain = weights is None and mode != "max" and _is_usual(handle)
    if is_plain and offsets is None and shape[1:] == (1,) and padding is None:
        return embed(handle, found, shape[:1])

    def apply(rows: torch.Tensor) -> torch.Tensor:
        return functional.embedding_bag(
            torch.from_numpy(positions.reshape(shape)).to(rows.device),
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=include_last_offset,
            padding_idx=padding,
        )

    sizes = _sizes_of_bags(shape, offsets, include_last_offset) if is_plain else None
    if sizes is None:
        return apply(_rows(handle, found))

    def transpose(gradient: torch.Tensor) -> torch.Tensor:
        bags = np.repeat(np.arange(len(sizes)), sizes)
        if mode == "mean":
            used = sizes
            if padding is not None:
                used = sizes - np.bincount(bags[positions == padding], minlength=len(sizes))
            gradient = gradient / torch.from_numpy(used.clip(min=1).astype(np.float32)[:, None])
        return _sum_by_row(gradient, positions, count, bags)

    return _of_rows(handle, found, apply, transpose)


def _is_usual(handle: torch.Tensor) -> bool:
    return handle.is_cpu and handle.dtype is torch.float32


def _rows(handle: torch.Tensor, found: Found) -> torch.Tensor:
    return _of_rows(handle, found, lambda rows: rows.to(handle.device, handle.dtype), lambda g: g)


def _sizes_of_bags(shape: torch.Size, offsets: object, has_last: bool) -> Ids | None:
    """None unless the bags plainly divide the ids among them. PyTorch then judges the arguments."""
    if len(shape) == 2 and offsets is None:
        return np.full(shape[0], shape[1])
    if len(shape) != 1 or not isinstance(offsets, torch.Tensor) or offsets.dim() != 1:
        return None
    starts = offsets.cpu().numpy()
    sizes: Ids = np.diff(starts if has_last else np.append(starts, shape[0]))
    return sizes if len(sizes) and sizes.min() >= 0 and sizes.sum() == shape[0] else None


def _sum_by_row(
    gradient: torch.Tensor, positions: Ids, count: int, sources: Ids | None = None
) -> torch.Tensor:
    """For each of `count` rows, the sum of the gradients of its uses, in the order of those.

    `sources` has each use's row of `gradient`. A row's uses form a bag, which PyTorch sums fast.
    """
    if count <= 1 << 16:  # NumPy sorts such numbers by radix
        order = positions.astype(np.uint16).argsort(kind="stable")
    else:
        order = torch.from_numpy(positions).argsort(stable=True).numpy()
    uses = np.bincount(positions, minlength=count)
    listed, starts = order if sources is None else sources[order], uses.cumsum() - uses
    return torch.embedding_bag(
        gradient.contiguous(), torch.from_numpy(listed), torch.from_numpy(starts)
    )[0]
