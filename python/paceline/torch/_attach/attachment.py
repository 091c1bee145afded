"""Follows one script from its first wrapper or optimizer to its exit."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline import kvstore
from paceline.torch._attach import _private, joining, reasons, sealed_group
from paceline.torch._attach._private import Hook
from paceline.torch._attach.bucket_pool import BucketPool
from paceline.torch._attach.final_models import FinalModels
from paceline.torch._attach.reasons import Reason
from paceline.torch._attach.steps import Steps, learning_rate_of
from paceline.torch._attach.wrapped_model import WrappedModel
from paceline.torch._job import Job
from paceline.torch._private import is_within_join
from paceline.torch._scalers import watch_scalers
from paceline.torch._streams import is_capturing
from paceline.torch._tables.placement import before_joining
from paceline.torch._wrappers import is_muted
from paceline.torch.host_input import size_of_batch

# How long ranks wait for each other at their first step. After a pass of DDP over all of them, all
# are known to come, though one may still be compiling.
_SECONDS_AFTER_A_PASS = 300
_SECONDS_OTHERWISE = 10


class Attachment:
    """Joins the job at the end of the script's first step, unless the script has done so itself.

    `variables` are the launcher's. A script that `uses_paceline` is followed only through its DDP.
    """

    def __init__(self, variables: Mapping[str, str], uses_paceline: bool) -> None:
        self._variables = variables
        self._uses_paceline = uses_paceline
        self._process = os.getpid()
        self._has_optimizer = False
        self._steps: Steps | None = None
        self._listens = False
        self._closed = not {"WORLD_SIZE", "DMLC_PS_ROOT_URI"} <= variables.keys()
        self._job: Job | None = None
        self._pool: BucketPool | None = None
        self._occasions: set[str] = set()  # on which the ranks have tried to join
        # By reducer, which a copy of a wrapper does not share.
        self._models: weakref.WeakKeyDictionary[Any, WrappedModel] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first: WrappedModel | None = None  # that has had a pass
        self._final_models = FinalModels()
        self._samples: dict[WrappedModel, int] = {}  # in this step
        self._unreported: tuple[int, Any] | None = None  # the step before the job was joined
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []  # until then
        before_joining.append(self._join_for_tables)

    def add_optimizer(self, _: object) -> None:
        self._has_optimizer = True
        if self._steps is not None or not self._uses_paceline:
            self._follow_steps()

    def add_wrapper(self, ddp: DistributedDataParallel) -> None:
        if self._job is None and _private.has_reducer(ddp):
            self._wrappers = [*(each for each in self._wrappers if each()), weakref.ref(ddp)]
        if self._listens or not self._is_active() or not _private.has_reducer(ddp):
            return
        self._listens = True
        try:
            _private.listen(self)
        except AttributeError as error:
            if self._variables.get("RANK") == "0":
                print(
                    f"warning: Paceline cannot attach to this PyTorch's DDP: {error}",
                    file=sys.stderr,
                )
            return
        watch_scalers()
        self._follow_steps()
        self._follow_evaluation()

    def between_passes(self) -> None:
        if self._steps is not None:
            self._steps.between_passes()
            if self._job is None and self._first is not None and self._is_active():
                self._join_after_pass(self._first)

    def on_forward(self, ddp: DistributedDataParallel, inputs: Any, keywords: Any) -> None:
        if not self._is_active() or not _private.has_reducer(ddp) or is_muted(ddp):
            return
        if torch.is_grad_enabled() and not is_capturing():
            model = self._model_of(ddp)
            model.before_pass(ddp)
            self._samples[model] = self._samples.get(model, 0) + size_of_batch((inputs, keywords))
        if self._job is not None and not self._job.has_optimizer:
            self._job.progress.note_forward(ddp.module, ())

    def on_buffers(self, ddp: DistributedDataParallel, broadcast: Callable[[], None]) -> None:
        model = self._models.get(ddp.reducer) if _private.has_reducer(ddp) else None
        if model is not None and self._is_active():
            model.timer.time_buffers(broadcast)
        else:
            broadcast()

    def shadow(self, ddp: DistributedDataParallel, backward: Callable[[], None]) -> None:
        if self._steps is None or not self._is_active():
            backward()
            return
        self._model_of(ddp).shadow(backward)
        self._steps.after_shadow_pass()

    def takes_hook(self, reducer: object, state: object, hook: Hook) -> bool:
        self._hooked.add(reducer)
        return reducer in self._models and self._models[reducer].takes_hook(state, hook)

    def _is_active(self) -> bool:
        ours = None if self._job is None else self._job.store
        return not self._closed and os.getpid() == self._process and kvstore.current() is ours

    def _follow_steps(self) -> None:
        if self._steps is None:
            self._steps = Steps(self._end_step)
        self._steps.has_optimizer |= self._has_optimizer

    def _follow_evaluation(self) -> None:
        """Scripts often evaluate the model within the wrapper, where DDP does not see it."""
        evaluate = nn.Module.eval

        @functools.wraps(evaluate)
        def watched(module: nn.Module) -> nn.Module:
            result = evaluate(module)
            if not torch.compiler.is_compiling() and self._job is not None and self._is_active():
                wrappers = (model.wrapper() for model in list(self._models.values()))
                if any(w is not None and (module is w or module is w.module) for w in wrappers):
                    with torch.no_grad():
                        self._job.progress.note_forward(module, ())
            return result

        nn.Module.eval = watched  # type: ignore[assignment, method-assign]

    def _model_of(self, ddp: DistributedDataParallel) -> WrappedModel:
        if (model := self._models.get(ddp.reducer)) is None:
            reason = self._reason_for(ddp)
            model = self._models[ddp.reducer] = WrappedModel(ddp, reason, self._note_pass)
        return model

    def _reason_for(self, ddp: DistributedDataParallel) -> Reason | None:
        has_hook = ddp.reducer in self._hooked or _private.was_made_with_hook(ddp)
        return reasons.for_wrapper(ddp, has_hook, self._variables)

    def _note_pass(self, model: WrappedModel) -> None:
        assert self._steps is not None
        self._steps.note_pass()
        self._first = self._first or model
        ddp = model.wrapper()
        if self._job is not None and not model.has_entered and ddp is not None:
            self._enter(model, ddp, self._job)

    def _enter(self, model: WrappedModel, ddp: DistributedDataParallel, job: Job) -> None:
        model.enter(ddp, job, self._pool)
        if job.store.rank == 0 and ddp.process_group.size() == job.store.num_workers:
            self._final_models.add(ddp)

    def _end_step(self, optimizer: Optimizer | None) -> None:
        if not self._is_active() or is_capturing():
            return
        for model in self._samples:
            model.end_step()
        # With several models, only a loader can tell the samples.
        samples, self._samples = sum(self._samples.values()) * (len(self._samples) == 1), {}
        self._unreported = samples, learning_rate_of(optimizer)
        if self._job is not None:
            self._report(self._job)
        elif self._first is not None:
            # Under Join, the ranks that are out of inputs can meet the others only between passes.
            ddp = self._first.wrapper()
            if ddp is None or not is_within_join(ddp):
                self._join_after_pass(self._first)
        elif optimizer is not None and dist.is_initialized() and not self._uses_paceline:
            self._join("step", reasons.for_optimizer(optimizer), _SECONDS_OTHERWISE)

    def _report(self, job: Job) -> None:
        if self._unreported is None:
            return
        (samples, learning_rate), self._unreported = self._unreported, None
        # A job that is being stopped must let the script save.
        with contextlib.suppress(kvstore.Error):
            if not job.has_optimizer:
                job.progress.end_step(learning_rate, samples)

    def _join_after_pass(self, model: WrappedModel) -> None:
        all_come = model.reason is None or model.reason.is_plain_ddp
        seconds = _SECONDS_AFTER_A_PASS if all_come else _SECONDS_OTHERWISE
        self._join("pass", model.reason, seconds)

    def _join_for_tables(self) -> None:
        """They need the servers before the first step. With no DDP, they count the steps."""
        ddp = next(filter(None, (each() for each in self._wrappers)), None)
        if ddp is not None and self._steps is not None and self._job is None and self._is_active():
            self._join("pass", self._reason_for(ddp), _SECONDS_AFTER_A_PASS)

    def _join(self, occasion: str, reason: Reason | None, seconds: float) -> None:
        if occasion in self._occasions:
            return
        self._occasions.add(occasion)
        together, reason = joining.agree(occasion, reason, seconds, self._variables)
        if not together:
            self._unreported = None
            return
        store = kvstore.create_for_plain_script()
        store.before_close(self._close)
        if reason is None:
            settings = {"gradients": "DDP's buckets, averaged on the servers"}
            self._job = joining.describe_plain_script(store, settings, {})
            self._pool = BucketPool(self._job)
        else:
            if store.rank == 0 and sealed_group.is_wanted(self._variables):
                store.warn(f"the script's gradients are not encrypted, because {reason.text}")
            unseen = {"unseen": reason.unseen} if reason.unseen else {}
            self._job = joining.describe_plain_script(store, {"observed": reason.text}, unseen)
        if self._first is not None and (ddp := self._first.wrapper()) is not None:
            self._enter(self._first, ddp, self._job)
        self._report(self._job)

    def _close(self) -> None:
        if self._steps is not None:
            self._steps.between_passes()
        self._closed = True
        if self._job is not None:
            self._final_models.save(self._job.store)
