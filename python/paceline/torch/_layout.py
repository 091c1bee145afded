"""How a parameter's elements lie in a key."""

import torch

from paceline.kvstore import KeyInit


class Layout:
    """The order of a parameter's memory, so that channels_last travels without being reordered."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.count = parameter.numel()
        self._shape = parameter.shape
        self._strides = torch.empty_like(parameter, device="meta").stride()
        self._axes = [axis for axis, side in enumerate(self._shape) if side != 1]
        self.order = sorted(self._axes, key=lambda axis: -self._strides[axis])  # outermost first

    def shaped(self, flat: torch.Tensor, offset: int | None = None) -> torch.Tensor:
        """A view of `flat` with the parameter's shape. `offset` counts from its storage's start."""
        return flat.as_strided(self._shape, self._strides, offset)

    def matches(self, tensor: torch.Tensor) -> bool:
        """Whether its memory has the elements in the key's order, with no gaps."""
        return all(tensor.stride(axis) == self._strides[axis] for axis in self._axes)

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """A float32 copy of the elements, in the key's order."""
        flat = tensor.new_empty(self.count, dtype=torch.float32)
        self.shaped(flat).copy_(tensor.detach())
        return flat

    def declare(self, key: str, flat: torch.Tensor | None) -> KeyInit:
        """A key outside the model file, on whose order of axes the workers must agree."""
        return KeyInit(
            key,
            flat,
            shape=tuple(self._shape[axis] for axis in self.order) or (1,),
            axis_order=() if self.order == self._axes else tuple(map(self.order.index, self._axes)),
            saved=False,
        )
