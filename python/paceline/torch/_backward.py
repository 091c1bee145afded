"""Follows autograd's backward passes.

Within a compiled function that calls `backward()`, torch.compile would trace the callbacks too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline.kvstore import KVStore, UsageError
from paceline.torch._keys import Sum


def backward_on_calling_thread() -> AbstractContextManager[None]:
    """Within it, this thread runs its own backward passes, also for tensors on a GPU.

    Autograd would leave those to a thread for each device. Python handles signals only on the main
    thread, so a wait for other workers there would not answer Ctrl-C.
    """
    return torch.autograd.set_multithreading_enabled(False)


def on_gradient(parameter: nn.Parameter, callback: Callable[[], None]) -> RemovableHandle:
    """Calls back whenever backward has added to `.grad`, even if the parameter is frozen now."""
    trainable = parameter.requires_grad
    parameter.requires_grad = True
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
        torch.compiler.disable(lambda _: callback())
    )
    parameter.requires_grad = trainable
    return handle


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: calls back just before the user's `backward()` returns."""

    @torch.compiler.disable
    def end_of_pass() -> None:
        # Reentrant checkpointing runs a pass of its own inside one node of the user's pass.
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
            return

        @torch.compiler.disable
        def end_of_node(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(end_of_node)

    torch.autograd.Variable._execution_engine.queue_callback(end_of_pass)


def dense_gradient(name: str, parameter: nn.Parameter) -> torch.Tensor | None:
    """The parameter's gradient, if it is of a kind that can be exchanged."""
    gradient = parameter.grad
    if gradient is not None and gradient.layout != torch.strided:
        raise UsageError(
            f"'{name}' has a sparse gradient, which Paceline does not exchange.\n"
            "  Create its module with sparse=False."
        )
    if gradient is not None and gradient.requires_grad:
        raise UsageError(
            f"the gradient of '{name}' comes from backward(create_graph=True), and the exchange "
            "cannot be differentiated.\n  Use torch.autograd.grad for that pass."
        )
    return gradient


class BackwardSum:
    """Adds up numbers over the workers after each backward pass, which all must have made."""

    def __init__(self, store: KVStore, key: str, count: int) -> None:
        self._count = count
        self._sum = Sum(store, key, count + 1)

    def of(self, values: list[float], device: torch.device) -> list[float]:
        """Collective."""
        *totals, workers_updating = self._sum.of([*values, 0.0], device)
        if workers_updating > 0:
            raise UsageError(
                "this worker has made more backward passes since its last step() than another, "
                "which is already updating its weights.\n  Run those that not all workers make "
                "under optimizer.no_sync(), and skip a step on all workers or on none."
            )
        return totals

    def end_step(self) -> None:
        """Collective, but it does not wait: only a worker in a further pass needs to hear it."""
        updating = [0.0] * self._count + [1.0]
        self._sum.start(torch.tensor(updating, dtype=torch.float32, device="cpu"))
