"""When the models of a job with local steps are settled, without the script asking for it."""

import inspect
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from paceline.torch._job import Job
from paceline.torch._local import frameworks, occasions
from paceline.torch._local.pauses import Outcome, Pauses
from paceline.torch._local.shared_model import SharedModel
from paceline.torch._private import uncompiled

# How long a rank waits for those that have taken the same step, and neither come nor go on.
_SECONDS_AT_A_USE = 5
_SECONDS_AT_A_BARRIER = 30
_SECONDS_AT_EXIT = 300
_STRIKES = 2


@dataclass
class _Site:
    """A place in the script, with the calls that lead there."""

    step: int  # of the latest visit
    quick_returns: int = 0  # in a row
    timeouts: int = 0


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
        self._period = job.local_steps.period
        self._pauses = Pauses.among(job.store)
        self._steps = 0
        self._sites: dict[int, _Site] = {}
        self._missed_at: int | None = None  # the step of the latest attempt that failed
        self._has_failed = False
        self._stop_listening = occasions.listen(self)
        frameworks.adapt(self._period)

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
            self._complete_step()
            self._job.progress.note_evaluation()
            self._try_to_settle(_SECONDS_AT_A_USE, quick=1)

    def before_saving(self, module: nn.Module) -> None:
        if self._is_apart() and self._models_in(module):
            self._try_to_settle(_SECONDS_AT_A_USE)

    def before_loading(self, module: nn.Module) -> None:
        if not self._is_apart() or self._job.leases:
            return
        loaded = [each for each in self._models_in(module) if each.is_apart]
        if self._pauses is None or self._job.loop is not None:
            for model in loaded:
                model.note_load()
        elif loaded:
            self._try_to_settle(_SECONDS_AT_A_USE, quick=1, retries=True)

    def before_barrier(self) -> None:
        self._try_to_settle(_SECONDS_AT_A_BARRIER, retries=True)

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
        self, seconds: float, quick: int | None = None, retries: bool = False
    ) -> None:
        """A site is left alone while the script comes back to it within `quick` steps, as one does
        that keeps an average of its weights. So is a site that the others do not come to.

        `retries`: all ranks are likely to come here, also if they have not met at this step yet.
        """
        if self._job.loop is not None or not self._is_apart():
            return
        self._complete_step()
        if self._pauses is None:
            if self._job.store.num_workers == 1 and not self._is_habit(self._visit(quick)):
                self.settle()
            return
        site = self._visit(quick)
        if self._is_habit(site) or (self._missed_at == self._steps and not retries):
            return
        began = time.monotonic()
        outcome = self._pauses.meet(seconds)
        self._job.store.add_wait("peers", began)
        site.timeouts = site.timeouts + 1 if outcome is Outcome.TIMED_OUT else 0
        if outcome is Outcome.TOGETHER:
            self.settle()
        else:
            self._missed_at = self._steps

    def _visit(self, quick: int | None) -> _Site:
        frames = traceback.walk_stack(inspect.currentframe())
        place = hash(tuple((frame.f_code, line) for frame, line in frames))
        site = self._sites.setdefault(place, _Site(self._steps))
        if (gap := self._steps - site.step) > 0:
            is_quick = gap <= (quick or max(self._period // 2, 1))
            site.step, site.quick_returns = self._steps, (site.quick_returns + 1) * is_quick
        return site

    @staticmethod
    def _is_habit(site: _Site) -> bool:
        return max(site.quick_returns, site.timeouts) >= _STRIKES
