"""Finds what would silently make a tracked script's resume differ from an undisturbed run."""

import gc
from collections.abc import Iterator, Mapping

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paceline.torch._job import Job
from paceline.torch._plain_optimizers import optimizers_that_stepped
from paceline.torch._recovery.tracked import Tracked
from paceline.torch._scalers import a_scaler_is_in_use
from paceline.torch._tables.table import dense_only, tables_among


class Flaws:
    """Only plain ones. A tracked object of the script's own may hold what seems forgotten."""

    def __init__(self, job: Job, tracked: Tracked) -> None:
        self._job = job
        self._tracked = tracked
        self._steps = 0  # when it last looked
        self._was_ahead = False

    def look(self, steps: int) -> None:
        """After that many steps of this worker. It acts after the first two."""
        before, self._steps = self._steps, steps
        if before >= 2 or before == steps:
            return
        if before == 0:
            self._look_for_forgotten()
        was_ahead, self._was_ahead = self._was_ahead, self._job.progress.holds_a_batch
        # A script that skips its very first batch looks the same, which must not spoil a restart.
        is_new = self._job.store.resumed is None and not self._job.store.joined_late
        if was_ahead and self._was_ahead and is_new:
            self._job.object_to(
                "it takes each batch a step ahead, and a resume would skip that one",
                "Iterate over the loader itself, which loads ahead with num_workers.",
            )

    @dense_only()
    def _look_for_forgotten(self) -> None:
        job, things = self._job, self._tracked.objects.values()
        # Such an object may hold the state in a form of its own.
        is_unsure = any(type(each).__module__.split(".")[0] != "torch" for each in things)
        for name in self._find_forgotten(is_unsure):
            advice = f"Add optimizer.track({name}=...)."
            if not is_unsure:
                job.object_to(f"its {name.replace('_', ' ')} is not tracked", advice)
            elif job.members.is_first and (job.store.checkpoints or job.store.min_workers > 0):
                job.store.warn(
                    f"nothing that is tracked seems to hold the state of the script's {name}, "
                    f"which would then start anew after a resume, and on a joiner. {advice}"
                )

    def _find_forgotten(self, is_unsure: bool) -> Iterator[str]:
        tracked = self._tracked
        things = tracked.objects.values()
        wrapped = [each.optimizer for each in tracked.strategies]
        states = [each.state_dict() for each in things if not isinstance(each, nn.Module)]
        has_scheduler = any(isinstance(each, LRScheduler) for each in things)
        if not has_scheduler and not _has_key(states, "last_epoch") and _is_scheduled(wrapped):
            yield "scheduler"
        if a_scaler_is_in_use() and not _has_key(states, "_growth_tracker"):
            yield "scaler"
        ours = {number for replica in tracked.replicas for number in replica.names}
        for optimizer in () if is_unsure else optimizers_that_stepped():
            is_covered = any(optimizer is each for each in (*wrapped, *things))
            if not is_covered and _has_state(optimizer, ours):
                yield "second_optimizer"


def _has_state(optimizer: Optimizer, parameters: set[int]) -> bool:
    """For those with these ids. Of a table it has only the rate, which a scheduler changes."""
    if not parameters.isdisjoint(map(id, optimizer.state)):
        return True
    tables = (each for group in optimizer.param_groups for each in tables_among(group["params"]))
    return any(id(each.handle) in parameters for each in tables) and _is_scheduled([optimizer])


def _is_scheduled(optimizers: list[Optimizer]) -> bool:
    if any("initial_lr" in each.param_groups[0] for each in optimizers):
        return True
    # This one leaves no trace in its optimizer, which may be a wrapper with the same groups.
    plateaus = (each for each in gc.get_objects() if type(each) is ReduceLROnPlateau)
    groups = [each.optimizer.param_groups for each in plateaus if hasattr(each, "optimizer")]
    return any(each.param_groups is found for each in optimizers for found in groups)


def _has_key(state: object, key: str) -> bool:
    if isinstance(state, Mapping):
        return key in state or _has_key(list(state.values()), key)
    return isinstance(state, list | tuple) and any(_has_key(each, key) for each in state)
