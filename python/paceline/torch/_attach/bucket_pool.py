"""The keys through which DDP's buckets travel.

Keys last as long as the job, and a script may wrap any number of models, or one again and again.
So a bucket borrows a key of its size for one backward pass.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch

from paceline import _native
from paceline.torch._job import Job
from paceline.torch._mean import Mean

_Kind = tuple[int, torch.dtype, torch.device]

# The keys hold at most this many of the largest model, and then this many elements more.
_MOST_MODELS = 4
_SPARE_ELEMENTS = 2**24


@dataclass(frozen=True)
class Loan:
    kind: _Kind
    mean: Mean
    memory: torch.Tensor | None  # that the servers of this host reach, if the bucket suits it


class BucketPool:
    """All workers make the same calls, in the same order."""

    def __init__(self, job: Job) -> None:
        self.store = job.store
        self._names = job.names
        self._members = job.members
        self._free: defaultdict[_Kind, list[Loan]] = defaultdict(list)
        self._elements = 0
        self._most_elements = 0
        self._reaches_gpus: bool | None = None
        self._told: set[str] = set()

    def borrow(self, bucket: torch.Tensor, model_elements: int) -> Loan | None:
        """None, with a warning, if the script's own back end must take the bucket."""
        kind = count, dtype, device = bucket.numel(), bucket.dtype, bucket.device
        if free := self._free[kind]:
            return free.pop()
        if count == 0:
            return None
        if bucket.is_cuda and not self._all_reach(device):
            self.tell("a worker's package cannot use its GPU, as when it is built without CUDA")
            return None
        self._most_elements = max(self._most_elements, _MOST_MODELS * model_elements)
        if self._elements + count > self._most_elements + _SPARE_ELEMENTS:
            self.tell("the servers hold the buckets of too many earlier models")
            return None
        self._elements += count
        mean = Mean(self.store, {self._names.take("DDP's bucket"): count}, dtype, device)
        return Loan(kind, mean, mean.allocate() if mean.allocates_shared_memory else None)

    def give_back(self, loan: Loan) -> None:
        self._free[loan.kind].append(loan)

    def tell(self, reason: str) -> None:
        """Not collective. Says once why the exchange does not carry some gradients."""
        if reason not in self._told and self.store.rank == 0:
            self.store.warn(f"the script's own back end carries some gradients, because {reason}")
        self._told.add(reason)

    def _all_reach(self, gpu: torch.device) -> bool:
        if self._reaches_gpus is None:
            (unable,) = self._members.reduce("DDP's GPUs", [not _native.can_open_gpu(gpu.index)])
            self._reaches_gpus = unable == 0
        return self._reaches_gpus
