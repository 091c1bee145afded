"""Makes the workers' GradScalers skip the same steps, although each sees only its own gradients."""

from collections.abc import Callable, Iterable

import torch

from paceline.kvstore import Error
from paceline.torch._job import Job
from paceline.torch._passes import BackwardSum
from paceline.torch._private import entries_of
from paceline.torch._readback import Readback
from paceline.torch._sparse.rows import Rows, width_of


class Overflows:
    """If one worker's gradients are not finite after a backward pass, no worker's are."""

    def __init__(self, job: Job, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._store = job.store
        self._passes = job.passes
        self._parameters = parameters
        self._members = job.members
        self._name = job.names.take("overflows")
        self._bad_ranks: list[int] | None = None  # None: not compared since the last step
        job.passes.add(self)

    @property
    def _totals(self) -> BackwardSum:
        """With a number for each member: its rank plus one, if it has overflowed."""
        return BackwardSum(self._members, self._name, self._members.count)

    def close(self) -> None:
        self._passes.remove(self)

    def catch_up(self) -> None:
        """Collective. In a step, which may follow no backward pass on this worker."""
        if self._bad_ranks is None:
            self._passes.conclude_in_step(self)

    def conclude(self, in_step: bool) -> None:
        owners = [each for each in self._parameters() if each.grad is not None]
        gradients = [_values_of(each.grad) for each in owners if each.grad is not None]
        # An infinity or a NaN survives any sum.
        sums = [gradient.sum(dtype=torch.float32) for gradient in gradients]
        device = sums[0].device if sums else torch.device("cpu")
        mine = [0.0] * self._members.count
        if sums:
            finite = torch.stack([each.to(device) for each in sums]).isfinite().all()
            # A scaler may read the gradients as soon as backward returns, so this cannot be later.
            mine[self._store.place] = (1 - float(Readback(finite))) * (self._store.rank + 1)
        self._bad_ranks = [int(each) - 1 for each in self._totals.of(mine, device) if each]
        if self._bad_ranks and owners:
            _spoil(owners[0])
        elif self._bad_ranks and (trained := [p for p in self._parameters() if _is_trained(p)]):
            # The pass has reached only tables, and the scaler must find the overflow all the same.
            smallest = min(trained, key=torch.numel)
            smallest.grad = torch.full_like(smallest, torch.inf)

    def before_step(self, step: int) -> None:
        """Raises if an overflow was not skipped, and names the worker that really had it."""
        self._totals.end_step()
        bad_ranks, self._bad_ranks = self._bad_ranks, None
        if bad_ranks:
            raise Error(
                f"worker {bad_ranks[0]} has a NaN or an infinity in its gradients in step {step}, "
                "which was not applied.\n  If training diverged, lower the learning rate or "
                "lengthen the warm-up."
            )


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and parameter.numel() > 0


def _values_of(gradient: torch.Tensor) -> torch.Tensor:
    return entries_of(gradient)[1] if gradient.is_sparse else gradient


def _spoil(parameter: torch.Tensor) -> None:
    assert parameter.grad is not None
    if parameter.grad.is_sparse:  # it may have no rows
        ids = torch.zeros(1, dtype=torch.int64, device="cpu")
        values = ids.new_full((1, width_of(parameter)), torch.inf, dtype=torch.float32)
        parameter.grad = Rows(ids, values).as_gradient(parameter)
    else:
        parameter.grad.fill_(torch.inf)
