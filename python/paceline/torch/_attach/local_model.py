"""What Paceline does for one DistributedDataParallel under --local-steps."""

import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline.torch._attach import _private
from paceline.torch._backward import on_gradient
from paceline.torch._job import Job
from paceline.torch._local.shared_model import SharedModel
from paceline.torch._local.sharing import Sharing

_MOST_PASSES = 256  # of a step, where no optimizer is seen to take it


class LocalModel:
    """Its steps are counted by the backward passes that DDP would have reduced.

    Only those are sure to be equally many on all ranks, since each rank now has gradients of its
    own by which to skip an update. The first update tells how many passes make a step.
    """

    def __init__(self, job: Job, ddp: DistributedDataParallel, momentum: float) -> None:
        self.wrapper = weakref.ref(ddp)
        self.samples = 0  # in this step
        self._job = job
        self._sharing = Sharing.of(job)
        ignored = ddp.parameters_to_ignore
        parameters = [each for each in ddp.module.named_parameters() if each[0] not in ignored]
        self._ids = {id(parameter) for _, parameter in parameters}
        self.shared = SharedModel(
            job, ddp.module, parameters, _private.shares_buffers(ddp), momentum
        )
        self._hooks = [
            on_gradient(parameter, self._on_gradient)
            for _, parameter in parameters
            if parameter.is_floating_point() and not parameter.is_inference()
        ]
        self._expects_pass = False
        self._passes = 0  # in this step
        self._passes_a_step: int | None = None

    def before_forward(self, samples: int, reduces: bool, has_optimizer: bool) -> None:
        self.samples += samples
        self._expects_pass |= reduces
        if self._passes_a_step is None and (not has_optimizer or self._passes >= _MOST_PASSES):
            self._passes_a_step = 1

    def after_update(self, optimizer: Optimizer) -> None:
        """Or after GradScaler has skipped it."""
        if self._passes_a_step is not None and self.shared.is_apart:
            return
        if self._ids.isdisjoint(id(p) for group in optimizer.param_groups for p in group["params"]):
            return
        self.shared.note_change()
        if self._passes_a_step is None and self._passes > 0:
            (fewest,) = self._job.members.reduce("passes of a step", [-self._passes], "max")
            self._passes_a_step = int(-fewest)

    def complete_step(self) -> bool:
        """Returns False unless one has had all its passes."""
        if self._passes_a_step is None or self._passes < self._passes_a_step:
            return False
        self._passes -= self._passes_a_step
        self.shared.after_step(max(self.samples, 1))
        return True

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, _: nn.Parameter) -> None:
        if self._expects_pass:
            self._expects_pass = False
            self._passes += 1
            self.shared.before_step()
            self._sharing.note_step()
