"""Makes the workers' GradScalers skip the same steps, although each sees only its own gradients."""

from collections.abc import Iterable

import torch

from paceline.kvstore import Error
from paceline.torch._backward import BackwardSum
from paceline.torch._job import Job
from paceline.torch._readback import Readback


class Overflows:
    """If one worker's gradients are not finite after a backward pass, no worker's are."""

    def __init__(self, job: Job) -> None:
        self._store = job.store
        self._totals = BackwardSum(job.members, job.names.take("overflows"), job.store.num_workers)
        self._bad_ranks: list[int] | None = None  # None: not compared since the last step

    def share(self, parameters: Iterable[torch.Tensor]) -> None:
        """Collective."""
        gradients = [each.grad for each in parameters if each.grad is not None]
        # An infinity or a NaN survives any sum.
        sums = [gradient.sum(dtype=torch.float32) for gradient in gradients]
        device = sums[0].device if sums else torch.device("cpu")
        mine = [0.0] * self._store.num_workers
        if sums:
            finite = torch.stack([each.to(device) for each in sums]).isfinite().all()
            # A scaler may read the gradients as soon as backward returns, so this cannot be later.
            mine[self._store.rank] = 1 - float(Readback(finite))
        self._bad_ranks = [rank for rank, flag in enumerate(self._totals.of(mine, device)) if flag]
        if self._bad_ranks and gradients:
            gradients[0].fill_(torch.inf)

    def before_step(self, parameters: Iterable[torch.Tensor], step: int) -> None:
        """Raises if an overflow was not skipped, and names the worker that really had it."""
        if self._bad_ranks is None:
            self.share(parameters)
        self._totals.end_step()
        bad_ranks, self._bad_ranks = self._bad_ranks, None
        if bad_ranks:
            raise Error(
                f"worker {bad_ranks[0]} has a NaN or an infinity in its gradients in step {step}, "
                "which was not applied.\n  If training diverged, lower the learning rate or "
                "lengthen the warm-up."
            )
