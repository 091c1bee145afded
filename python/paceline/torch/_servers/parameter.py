"""One parameter whose update runs on the servers."""

from typing import Any

import torch
from torch import nn

from paceline.kvstore import KeyArray, KeyInit, Optimizer, PushPull, Ticket, UsageError, WholeStep
from paceline.torch._backward import dense_gradient
from paceline.torch._job import Job
from paceline.torch._layout import Layout
from paceline.torch._private import may_have_alias, write_mark
from paceline.torch._readback import Readback
from paceline.torch._servers.arrival import AwaitedParameter, arrivals
from paceline.torch._servers.rules import counts_steps, state_arrays
from paceline.torch._servers.sent_gradient import ADVICE, SentGradient
from paceline.torch._waiting import wait

_MOST_URGENT = 2**30


class ServedParameter:
    """Its gradient leaves, and its new weights come back, in one array beside the parameter.

    The reply may come while backward still reads the old weights, so it never lands in the
    parameter itself. Between steps that array also shows whether the script has changed them.
    A step goes through `stage`, `push` and `end_step`.
    """

    def __init__(
        self, job: Job, name: str, parameter: nn.Parameter, group: int, overlaps: bool
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.group = group
        self.key = job.names.take(name)
        self.nbytes = 4 * parameter.numel()
        self.priority = 0
        self.loaded = False  # the optimizer's own state for it must replace that on the servers
        self.staged = False
        self.takes_sparse = False  # its optimizer does, in PyTorch
        self._was_sparse = False
        self.rule: Optimizer | None = None  # that it was pushed with in this step
        self.ticket: Ticket | None = None
        self._store = job.store
        self._overlaps = overlaps
        self._layout = Layout(parameter)
        # The store takes a NumPy array faster than a tensor.
        self._exchanged: Any
        if parameter.is_cpu:
            self._exchanged = job.store.allocate(self._layout.count)
            self._flat = torch.from_numpy(self._exchanged)
        else:
            self._exchanged = self._flat = parameter.new_empty(self._layout.count).float()
        self._shaped = self._layout.shaped(self._flat)
        self._shaped.copy_(parameter.detach())
        self.has_gradient = False
        self._cleared = False  # step() took its gradient away, where PyTorch would have left it
        self._mark = write_mark(parameter)
        self._exposed = True  # the script may have had a way to write that leaves no mark
        self._suspect = False  # it has made such a write, and so may make one in any step
        self._marked = False  # the weights had a new mark when the gradient was staged
        self._differs: Readback | None = None  # from the servers' weights, if they were compared
        self._checksum: torch.Tensor | None = None

    def declaration(self) -> KeyInit:
        return self._layout.declare(self.key, self._flat.cpu())

    def require_arrived(self) -> None:
        """When it has got a gradient."""
        if self.ticket is not None and type(self.parameter) is AwaitedParameter:
            raise UsageError(
                f"'{self.name}' got a gradient from its weights of before the last step: code "
                "outside PyTorch's operations read it, or the graph is older than that step.\n"
                "  Call optimizer.synchronize() before that forward."
            )

    def stage(self, audit: bool) -> None:
        """Takes this step's gradient, if this worker has one. `audit` trusts no marks."""
        arrivals.settle(self.parameter, for_training=True)
        if self.parameter.grad is not None and self.parameter.grad.is_sparse:
            self._note_sparse_gradient()
        gradient, weights = dense_gradient(self.name, self.parameter), self.parameter.detach()
        mark = write_mark(weights)
        self._marked, self._mark = self._mark != mark, mark
        compares = audit or self._marked or self._exposed or self._suspect
        differs = weights.ne(self._shaped.to(weights)).any() if compares else None
        self._checksum = weights.sum(dtype=torch.float64) if audit else None
        self.has_gradient = gradient is not None
        if gradient is not None:
            self._shaped.copy_(gradient)
        # It comes last, so that the gradient is in place once the answer is there.
        self._differs = None if differs is None else Readback(differs)
        self.staged, self._cleared = True, False

    def _note_sparse_gradient(self) -> None:
        if not self.takes_sparse:
            raise UsageError(
                f"'{self.name}' has a sparse gradient, which Adam and AdamW do not take.\n"
                "  Give that parameter to SparseAdam, in a DistributedOptimizer of its own."
            )
        if not self._was_sparse and self._store.rank == 0:
            self._store.warn(
                f"'{self.name}' has a sparse gradient, but all its rows travel, because it is not "
                'the weight of a module with sparse=True alone. With update="workers" only the '
                "rows in use would."
            )
        self._was_sparse = True

    @property
    def is_compared(self) -> bool:
        return self._differs is not None

    def is_comparing(self) -> bool:
        """Whether `is_rewritten` would wait for a GPU."""
        return self._differs is not None and not self._differs.is_ready()

    def is_rewritten(self) -> bool:
        """Between `stage` and `push`: the script has changed weights, and the servers lack that."""
        return self._differs is not None and float(self._differs) != 0

    def fence(self) -> None:
        """An empty round, after which no reply is on its way. It fails unless all make it."""
        empty = PushPull(self.key, None, None, _MOST_URGENT, 0, optimizer=Optimizer("assign"))
        self._store.exchange(empty)

    def push(self, rule: Optimizer, step: int, whole: WholeStep | None) -> PushPull:
        """Returns the call to make, whose `ticket` must then be set."""
        self._suspect |= not self._marked and self.is_rewritten()
        self.rule, self._differs = rule, None
        pushed, weight = (self._exchanged, 1.0) if self.has_gradient else (None, 0.0)
        return PushPull(
            self.key,
            pushed,
            self._exchanged,
            self.priority,
            weight,
            "per_worker",
            rule,
            step,
            whole,
        )

    def require_untouched(self, rule: Optimizer) -> None:
        """Since backward staged it."""
        if not isinstance(self.parameter.grad, SentGradient):
            raise UsageError(
                f"the gradient of '{self.name}' was replaced or cleared after backward() had sent "
                f"it to the servers.\n  {ADVICE}"
            )
        if self.rule not in (None, rule):
            raise UsageError(
                f"the learning rate or another setting of '{self.name}' changed between backward() "
                "and step(), when the servers were already updating it.\n  Change it before "
                "backward() or after step(), or pass local_gradients=True."
            )
        same = self._checksum is None or torch.equal(
            self._checksum, self.parameter.detach().sum(dtype=torch.float64)
        )
        if not same or self._mark != write_mark(self.parameter):
            raise UsageError(
                f"'{self.name}' was changed between backward() and step(), when the servers were "
                "already updating it.\n  Change it after step(), or pass local_gradients=True."
            )

    def end_step(self) -> None:
        """From now on, whoever uses the parameter gets the result of the push."""
        parameter = self.parameter
        if isinstance(parameter.grad, SentGradient):
            parameter.grad, self._cleared = None, True
        self.staged, self.rule = False, None
        awaitable = arrivals.can_watch(parameter)
        deferred = self._overlaps and awaitable and not may_have_alias(parameter)
        if not deferred:
            self._arrive(for_training=True)
            self._exposed = True
        if deferred or (awaitable and self._store.is_async):
            arrivals.expect(parameter, self._arrive)
        else:
            arrivals.forget(parameter)

    def restore_zeros(self) -> None:
        """For `zero_grad(set_to_none=False)`, after which even an unused parameter is updated."""
        like = self.parameter
        if self._cleared and like.grad is None:
            like.grad = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        self._cleared = False

    def synchronize(self) -> None:
        """Puts the servers' weights in place, unless the script has changed this worker's."""
        arrivals.settle(self.parameter, for_training=False)
        self._exposed = True
        weights = self.parameter.detach()
        if self._store.is_async and torch.equal(weights, self._shaped.to(weights)):
            self._arrive(for_training=False)

    def compare(self) -> None:
        """Between steps, for `is_rewritten`."""
        weights = self.parameter.detach()
        self._differs = Readback(weights.ne(self._shaped.to(weights)).any())

    def may_be_changed(self) -> bool:
        """Between steps: whether the script may have done something that the servers lack."""
        return self.loaded or self._suspect or self._mark != write_mark(self.parameter)

    def start_fetch(self) -> None:
        """Between steps. `end_fetch` then overwrites the weights with the servers'."""
        arrivals.settle(self.parameter, for_training=True)
        self.ticket, self._differs = self._store.fetch(self.key, self._exchanged), None

    def end_fetch(self) -> None:
        self._arrive(for_training=True)
        self._exposed = True

    def _arrive(self, for_training: bool) -> None:
        # The reply to an async push looks ahead, to where the next gradient will land.
        fetches = self._store.is_async and not for_training
        if self.ticket is None and not fetches:
            return
        if self.ticket is not None:
            wait(self.ticket, self._flat.device)
            self.ticket = None
        if fetches:
            self._store.fetch(self.key, self._exchanged).wait()
        self.parameter.detach().copy_(self._shaped)
        self._mark = write_mark(self.parameter)
        self._exposed = not for_training

    def read_state(self, rule: Optimizer) -> dict[str, Any]:
        """Its entry in PyTorch's optimizer state, which is empty before the first update."""
        if not state_arrays(rule):
            return {}
        steps = self._inspect("updates").max()
        if steps == 0:
            return {}
        state = {"step": steps} if counts_steps(rule) else {}
        for name, array in state_arrays(rule).items():
            values = self._layout.shaped(self._inspect(array))
            state[name] = values.to(self.parameter.device)
        return state

    def write(self, rule: Optimizer, state: dict[str, Any] | None) -> None:
        """Gives the servers rewritten weights, and `state` unless that is None."""
        if self.is_rewritten():
            self._overwrite("values", self.parameter, rule)
        if state is None:
            return
        zeros = torch.zeros(self.parameter.shape, device="cpu")
        arrays = {array: state.get(name) for name, array in state_arrays(rule).items()}
        for array, values in arrays.items():
            self._overwrite(array, zeros if values is None else values, rule)
        begun = any(values is not None for values in arrays.values())
        self._overwrite("updates", zeros + float(state.get("step", begun)), rule)

    def _inspect(self, array: KeyArray) -> torch.Tensor:
        values = torch.empty(self._layout.count, dtype=torch.float32, device="cpu")
        self._store.inspect(self.key, array, values).wait()
        return values

    def _overwrite(self, array: KeyArray, values: torch.Tensor, rule: Optimizer) -> None:
        if values.shape != self.parameter.shape:
            raise UsageError(
                f"the optimizer's state for '{self.name}' has the shape {tuple(values.shape)}, "
                f"and the parameter has {tuple(self.parameter.shape)}"
            )
        # A wait within backward could be for a worker that has first to meet this one in step().
        self._store.overwrite(self.key, array, self._layout.flat(values), rule.rule)
