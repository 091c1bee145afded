"""Tensors that began to be shared at the same time."""

from collections.abc import Iterator

import torch

from paceline import _native
from paceline.kvstore import native_of
from paceline.torch._job import Job
from paceline.torch._local.own_weights import OwnTensor, OwnWeights


class Part:
    """Collective. It sets the tensors to the shared weights, which are at first worker 0's."""

    def __init__(
        self, job: Job, tensors: list[OwnTensor], keys: list[str], momentum: float
    ) -> None:
        assert job.local_steps is not None
        self.tensors = tensors
        self.keys = keys
        self._restored: list[torch.Tensor] | None = None  # until the first step
        declared = [each.layout.declare(key, None) for each, key in zip(tensors, keys, strict=True)]
        self.steps = _native.LocalSteps(
            native_of(job.store),
            [
                (key, init.shape or (), init.axis_order, each.is_averaged)
                for key, init, each in zip(keys, declared, tensors, strict=True)
            ],
            OwnWeights(tensors),
            job.local_steps,
            job.store.wire_dtype,
            momentum,
        )

    def after_step(self, samples: int) -> None:
        self._restored = None
        self.steps.after_step(samples)

    def restore(self, name: str) -> bool:
        """Returns False if the checkpoint has no state that fits. It may be called again."""
        if self._restored is None:
            if not self.steps.restore(name):
                return False
            self._restored = [each.layout.flat(each.find().detach().cpu()) for each in self.tensors]
        for tensor, values in zip(self.tensors, self._restored, strict=True):
            tensor.merge(0, values)
        return True

    def restart(self) -> None:
        """Collective. The first worker's tensors become the shared ones, just as they are."""
        for tensor in self.tensors:
            if tensor.remainder is not None:
                tensor.remainder.zero_()
        self.steps.restart()

    def take_shared(self) -> None:
        """By this worker alone: the shared weights, as it has last heard of them."""
        for tensor, values in self._shared():
            tensor.merge(0, values)

    def is_edited(self) -> bool:
        """Where the parameters should be the shared ones. Any forward pass changes statistics."""
        return any(not (each.is_averaged or each.equals(values)) for each, values in self._shared())

    def _shared(self) -> Iterator[tuple[OwnTensor, torch.Tensor]]:
        for number, tensor in enumerate(self.tensors):
            values = torch.empty(tensor.layout.count, dtype=torch.float32, device="cpu")
            self.steps.read_shared(number, values.numpy())
            yield tensor, values
