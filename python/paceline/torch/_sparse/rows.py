"""Between PyTorch's sparse tensors and rows on the host."""

import math
from typing import NamedTuple

import torch
from torch import nn

from paceline.torch._private import entries_of


def has_rows(gradient: torch.Tensor | None) -> bool:
    """Whether it is sparse along its first axis alone, as an embedding's is."""
    return gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1


def width_of(weight: torch.Tensor) -> int:
    return math.prod(weight.shape[1:])


def sparse_weights(model: nn.Module) -> set[int]:
    """The ids of the weights that belong to modules with `sparse=True`, and to no other."""
    owners: dict[bool, set[int]] = {False: set(), True: set()}
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and bool(module.sparse)
        for name, parameter in module.named_parameters(recurse=False):
            owners[is_sparse and name == "weight"].add(id(parameter))
    return owners[True] - owners[False]


class Rows(NamedTuple):
    """Some rows of a weight's gradient, on the host. Those of equal ids add up."""

    ids: torch.Tensor  # int64
    values: torch.Tensor  # float32, one flat row for each id

    @staticmethod
    def none(width: int) -> "Rows":
        ids = torch.empty(0, dtype=torch.int64, device="cpu")
        return Rows(ids, ids.new_empty((0, width), dtype=torch.float32))

    @staticmethod
    def of(gradient: torch.Tensor) -> "Rows":
        """All of them, unless it `has_rows`. They may share its memory."""
        if not has_rows(gradient):
            ids, values = torch.arange(len(gradient), device="cpu"), gradient.to_dense()
        else:
            # A GPU sums the repeats first, so that fewer are copied.
            indices, values = entries_of(
                gradient if gradient.is_cpu else gradient.float().coalesce()
            )
            ids = indices[0]
        flat = values.detach().reshape(len(ids), width_of(gradient))
        return Rows(ids.cpu().contiguous(), flat.to("cpu", torch.float32).contiguous())

    def coalesced(self) -> "Rows":
        """With each id once, in ascending order."""
        ids, places = self.ids.unique(return_inverse=True)
        sums = self.values.new_zeros(len(ids), self.values.shape[1])
        return Rows(ids, sums.index_add_(0, places, self.values))

    def as_gradient(self, like: torch.Tensor) -> torch.Tensor:
        """Of rows that are coalesced."""
        return torch.sparse_coo_tensor(
            self.ids[None],
            self.values.view(len(self.ids), *like.shape[1:]),
            like.shape,
            dtype=like.dtype,
            device=like.device,
            check_invariants=False,
            is_coalesced=True,
        )
