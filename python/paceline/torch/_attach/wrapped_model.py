"""What Paceline does for one DistributedDataParallel."""

import functools
import weakref
from collections.abc import Callable

from torch.nn.parallel import DistributedDataParallel

from paceline.torch._attach import _private
from paceline.torch._attach._private import Hook
from paceline.torch._attach.bucket_pool import BucketPool
from paceline.torch._attach.comm_hook import CommHook
from paceline.torch._attach.reasons import OWN_HOOK, Reason
from paceline.torch._attach.reduction_timer import ReductionTimer
from paceline.torch._digest import ReplicaCheck
from paceline.torch._job import Job
from paceline.torch._private import is_within_join
from paceline.torch._sparse.rows import sparse_weights


class WrappedModel:
    """It exchanges the gradients, or with a `reason` only times the wait for them."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        reason: Reason | None,
        on_pass: Callable[["WrappedModel"], None],
    ) -> None:
        self.reason = reason
        self.wrapper = weakref.ref(ddp)
        self.has_entered = False
        passed = functools.partial(on_pass, self)
        self._hook = CommHook(ddp, passed) if reason is None else None
        self.timer = ReductionTimer(ddp.device, passed if self._hook is None else lambda: None)
        self._on_pass = passed
        self._check: ReplicaCheck | None = None
        self._has_stepped = False
        weakref.finalize(ddp, self._stop_checking).atexit = False

    def enter(self, ddp: DistributedDataParallel, job: Job, pool: BucketPool | None) -> None:
        """All ranks call between the same two passes. Without a pool the job is only observed."""
        self.has_entered = True
        self.timer.store = job.store
        job.progress.watch_device(ddp.device)
        if pool is not None and self.reason is not None:
            pool.tell(self.reason.text)
        elif pool is not None and self._hook is not None:
            self._hook.pool = pool
            self.timer.remove_hooks()
        if self.reason is None or self.reason.is_plain_ddp:
            parameters, sparse = _private.reduced_parameters(ddp), sparse_weights(ddp.module)
            self._check = ReplicaCheck(job, parameters.items(), lambda: sparse)

    def before_pass(self, ddp: DistributedDataParallel) -> None:
        """At a forward pass that a backward pass may follow."""
        if ddp.require_backward_grad_sync and (self._hook is None or self._hook.pool is None):
            self.timer.expect_pass(lambda: _private.reduced_parameters(ddp).values())
        if is_within_join(ddp):
            self._stop_checking()
        # Not within step(), after which a sharded optimizer has yet to share its weights.
        if self._has_stepped and self._check is not None:
            self._has_stepped = False
            self._check.after_step()

    def shadow(self, backward: Callable[[], None]) -> None:
        self._stop_checking()
        if self._hook is None:
            self._on_pass()
            backward()
            return
        self._hook.shadows = True
        try:
            backward()
        finally:
            self._hook.shadows = False

    def end_step(self) -> None:
        self._has_stepped = True
        self.timer.end_step()

    def takes_hook(self, state: object, hook: Hook) -> bool:
        """DDP takes one hook, so ours calls one that comes late. DDP itself refuses a third."""
        if self.reason is OWN_HOOK:
            return False
        self.reason = OWN_HOOK
        self._stop_checking()
        if self._hook is None:
            return False
        self._hook.delegate = functools.partial(hook, state)
        if self._hook.pool is not None:
            self._hook.pool.tell(OWN_HOOK.text)
        self._hook.pool = None
        return True

    def _stop_checking(self) -> None:
        if self._check is not None:
            self._check.close()
            self._check = None
