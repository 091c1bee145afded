"""Follows one script that was started with --local-steps."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline import kvstore
from paceline.torch import _wrappers, local_steps
from paceline.torch._attach import local_refusals
from paceline.torch._attach.final_models import FinalModels
from paceline.torch._attach.joining import describe_plain_script
from paceline.torch._attach.local_model import LocalModel
from paceline.torch._attach.steps import learning_rate_of
from paceline.torch._job import Job
from paceline.torch._local import frameworks
from paceline.torch._local.momentum import momentum_of
from paceline.torch._local.sharing import Sharing
from paceline.torch._private import communication_hooks
from paceline.torch._skipped_steps import around_scaler_steps
from paceline.torch.host_input import size_of_batch

_PHRASES = {"min-workers": "a tracked `DistributedOptimizer` in place of DDP, and `--min-workers`"}


class LocalAttachment:
    """Mutes every DDP wrapper, and joins the job at the first training pass of one.

    A wrapper around the model of a DistributedOptimizer is left to that.
    """

    def __init__(self, variables: Mapping[str, str], uses_paceline: bool) -> None:
        self._variables = variables
        self._uses_paceline = uses_paceline
        self._process = os.getpid()
        self._job: Job | None = None
        self._is_closed = False
        self._models: list[LocalModel] = []  # the steps of the first are the job's
        self._final_models = FinalModels()
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_optimizer = self._has_wrapper = False
        self._learning_rate: Any = None
        self._momentum = 0.0  # the highest of the optimizers so far

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._momentum = max(self._momentum, momentum_of(optimizer))
        if not self._has_optimizer:
            self._has_optimizer = True
            register_optimizer_step_pre_hook(self._before_update)
            register_optimizer_step_post_hook(self._after_update)
            around_scaler_steps(self._around_scaler_step)

    def add_wrapper(self, _: DistributedDataParallel) -> None:
        if (chosen := local_steps.choose(None)) is not None:
            frameworks.adapt(chosen.period)
        if not self._has_wrapper:
            self._has_wrapper = True
            _wrappers.take_over(self._before_forward)

    def _is_active(self) -> bool:
        return not self._is_closed and os.getpid() == self._process

    def _before_forward(self, ddp: DistributedDataParallel, inputs: Any) -> bool:
        """Returns whether the wrapper is muted."""
        if not self._is_active():
            return False
        if torch.is_grad_enabled():
            local_refusals.check_pass(ddp)
            self._complete_step()
            model = self._model_of(ddp)
            reduces = ddp.require_backward_grad_sync
            model.before_forward(size_of_batch(inputs), reduces, self._has_optimizer)
        if self._job is not None and not self._job.has_optimizer:
            self._job.progress.note_forward(ddp.module, ())
        return True

    def _model_of(self, ddp: DistributedDataParallel) -> LocalModel:
        """Collective for a new wrapper."""
        for known in self._models:
            if known.wrapper() is ddp:
                return known
        local_refusals.check_wrapper(ddp, self._variables)
        job = self._job or self._join()
        sharing = Sharing.of(job)
        sharing.settle()
        self._tell_of_hook(ddp, job)
        if job.store.rank == 0:
            self._final_models.add(ddp)
        model = next((each for each in self._models if each.shared.model is ddp.module), None)
        if model is not None:
            model.wrapper = weakref.ref(ddp)
        if self._models:
            gc.collect()  # so that all ranks see the same wrappers gone
        for gone in [each for each in self._models if each.wrapper() is None]:
            gone.close()
            self._models.remove(gone)
            sharing.models.remove(gone.shared)
        if model is None:
            self._models.append(model := LocalModel(job, ddp, self._momentum))
            sharing.models.append(model.shared)
            job.progress.watch_device(ddp.device)
        return model

    def _join(self) -> Job:
        store = kvstore.current() or kvstore.create_for_plain_script()
        settings = {"gradients": "each worker's own, with DDP muted"}
        self._job = job = describe_plain_script(store, settings, _PHRASES, local_steps.choose(None))
        store.before_close(self._close)
        Sharing.of(job).complete_steps_by(self._complete_step)
        return job

    def _tell_of_hook(self, ddp: DistributedDataParallel, job: Job) -> None:
        if job.members.is_first and communication_hooks(ddp):
            job.store.warn(
                "with --local-steps no gradients are exchanged, so DDP's communication hook is not "
                "called. To send fewer bytes, use --wire-dtype."
            )

    def _complete_step(self) -> None:
        for number, model in enumerate(self._models):
            while model.complete_step():
                # With several models, only a loader can tell the samples.
                samples, model.samples = model.samples * (len(self._models) == 1), 0
                assert self._job is not None
                if number == 0 and not self._job.has_optimizer:
                    # A job that is being stopped must let the script save.
                    with contextlib.suppress(kvstore.Error):
                        self._job.progress.end_step(self._learning_rate, samples)

    # torch.compile may trace the two hooks. The next forward pass then completes the step.

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or optimizer in self._checked or not self._is_active():
            return
        is_lost = not (self._has_wrapper or self._uses_paceline or kvstore.current())
        local_refusals.check_optimizer(optimizer, expects_wrapper=is_lost)
        if is_lost and not self._checked and self._variables.get("RANK") == "0":
            why = "has one worker" if dist.is_initialized() else "has no process group"
            print(
                f"warning: --local-steps does nothing for these steps: the script {why}, and no "
                "DDP wrapper.",
                file=sys.stderr,
            )
        self._checked.add(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_active():
            self._learning_rate = learning_rate_of(optimizer)
            for model in self._models:
                model.after_update(optimizer)
            self._complete_step()
            for model in self._models:
                model.shared.note_update()

    def _around_scaler_step(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        result = step()
        self._after_update(optimizer)
        return result

    def _close(self) -> None:
        """The job has settled the models by now."""
        assert self._job is not None
        self._is_closed = True
        if not self._job.models:
            self._final_models.save(self._job.store)
