"""When the models of a job with local steps are settled, without the script asking for it."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import nn

from paceline.torch._job import Job
from paceline.torch._local import frameworks, occasions
from paceline.torch._local.pauses import Outcome, Pauses
from paceline.torch._local.shared_model import SharedModel
from paceline.torch._local.sites import Site, Sites
from paceline.torch._packet import is_plain
from paceline.torch._private import uncompiled

# How long a rank waits for those that have taken the same step, and neither come nor go on.
_SECONDS_AT_A_USE = 5
_SECONDS_AT_A_BARRIER = 30
_SECONDS_AT_EXIT = 300

_SAVES_OFTEN = (
    "the script takes the model's state_dict() every few steps, and with local steps the ranks "
    "then wait for a whole exchange. Save less often. For an average of the weights, read "
    "parameters()."
)
_SAVES_OWN = (
    "torch.save has got this rank's own model, which lacks the others' latest local steps. For the "
    "shared one, {}."
)
_AT_A_BARRIER = "let all ranks call dist.barrier() just after the save, and not at every step"
_AFTER_SETTLING = "save after a tracked pass, or after optimizer.synchronize() on every worker"
_BETWEEN_PASSES = "save between passes over the loader"


class Sharing:
    """A tracked loop says itself when to settle. Elsewhere the ranks try at each occasion."""

    @staticmethod
    def of(job: Job) -> "Sharing":
        job.sharing = job.sharing or Sharing(job)
        return job.sharing

    def __init__(self, job: Job) -> None:
        assert job.local_steps is not None
        self.models: list[SharedModel] = []
        self._complete_step: Callable[[], None] = lambda: None
        self._job = job
        self._pauses = Pauses.among(job.store)
        self._steps = 0
        self._sites = Sites(job.local_steps.period)
        self._warnings: set[str] = set()
        self._missed_at: int | None = None  # the step of the latest attempt that failed
        self._has_failed = False
        self._stop_listening = occasions.listen(self)
        frameworks.adapt(job.local_steps.period)

    def complete_steps_by(self, complete: Callable[[], None]) -> None:
        """For a script in which it may show only later that a step has ended."""
        self._complete_step = complete

    def note_step(self) -> None:
        """All workers count alike."""
        self._steps += 1
        self._has_failed = False
        if self._pauses is not None:
            self._pauses.note_step()

    def settle(self) -> None:
        """Collective."""
        self._complete_step()
        for model in self.models:
            model.settle()

    def finish(self, has_stopped: bool) -> None:
        """As the store closes."""
        self._stop_listening()
        if not (has_stopped or self._has_failed):
            self._complete_step()
            together = not self._job.leases and self._meet_at_exit()
            for model in self.models:
                model.finish(together)
        if self._pauses is not None:
            self._pauses.leave()

    def before_evaluation(self, module: nn.Module) -> None:
        if any(module is uncompiled(each.model) for each in self.models):
            site = self._visit()
            self._job.progress.note_evaluation()
            self._try_to_settle(site, _SECONDS_AT_A_USE)

    def before_saving(self, module: nn.Module) -> None:
        if self._is_apart() and self._models_in(module):
            self._try_to_settle(site := self._visit(), _SECONDS_AT_A_USE)
            if site.is_frequent and not self._is_apart() and self._pauses is not None:
                self._warn_once(_SAVES_OFTEN)

    def before_writing(self, tensors: list[torch.Tensor]) -> None:
        apart = (p for each in self.models if each.is_apart for p in each.model.parameters())
        if not self._job.members.are_several or _addresses(tensors).isdisjoint(_addresses(apart)):
            return
        if self._pauses is not None and self._job.loop is None:
            advice = _AT_A_BARRIER
        else:
            advice = _BETWEEN_PASSES if self._job.leases else _AFTER_SETTLING
        self._warn_once(_SAVES_OWN.format(advice))

    def before_loading(self, module: nn.Module) -> None:
        if not self._is_apart() or self._job.leases:
            return
        loaded = [each for each in self._models_in(module) if each.is_apart]
        if self._pauses is None or self._job.loop is not None:
            for model in loaded:
                model.note_load()
        elif loaded:
            self._try_to_settle(self._visit(), _SECONDS_AT_A_USE, retries=True)

    def before_barrier(self) -> None:
        # All ranks count this visit, also one that has just settled the models by saving.
        site = self._visit()
        self._try_to_settle(site, _SECONDS_AT_A_BARRIER, retries=True, asks=not site.is_frequent)

    def before_exit(self, has_failed: bool) -> None:
        self._has_failed = has_failed

    def _meet_at_exit(self) -> bool:
        """Without a process group it is taken for granted: the job finds a deadlock if need be."""
        if self._pauses is None or not self._is_apart():
            return True
        store = self._job.store
        seconds = _SECONDS_AT_A_USE if store.stop_requested else _SECONDS_AT_EXIT
        deadline = time.monotonic() + seconds
        while (outcome := self._pauses.meet(seconds)) is Outcome.TIMED_OUT:
            if time.monotonic() > deadline:  # or else it was another rank that gave up
                break
        if outcome is not Outcome.TOGETHER and self._job.members.is_first:
            store.warn(
                "the ranks have not ended at the same step, so model.safetensors has the shared "
                "weights without the latest local steps"
            )
        return outcome is Outcome.TOGETHER

    def _is_apart(self) -> bool:
        return any(each.is_apart for each in self.models)

    def _models_in(self, module: nn.Module) -> list[SharedModel]:
        own = set(map(id, module.parameters()))
        return [m for m in self.models if not own.isdisjoint(map(id, m.model.parameters()))]

    def _try_to_settle(
        self, site: Site, seconds: float, retries: bool = False, asks: bool = True
    ) -> None:
        """`retries`: all ranks are likely to come here, also if they have not met at this step yet.

        Unless it `asks`, the models are settled only if another rank does.
        """
        if self._job.loop is not None or not self._is_apart() or site.is_left_alone:
            return
        if self._pauses is None:
            if self._job.store.num_workers == 1 and asks:
                self.settle()
            return
        if self._missed_at == self._steps and not retries:
            return
        began = time.monotonic()
        outcome = self._pauses.meet(seconds, asks)
        self._job.store.add_wait("peers", began)
        site.timeouts = site.timeouts + 1 if outcome is Outcome.TIMED_OUT else 0
        if outcome is Outcome.TOGETHER:
            self.settle()
        elif outcome is not Outcome.NONE_ASKS:
            self._missed_at = self._steps

    def _visit(self) -> Site:
        self._complete_step()
        return self._sites.visit([each.steps for each in self.models])

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._job.store.warn(text)


def _addresses(tensors: Iterable[torch.Tensor]) -> set[int]:
    made = (each for each in tensors if not nn.parameter.is_lazy(each))
    return {each.data_ptr() for each in made if is_plain(each) and each.numel() > 0}
