"""Follows autograd's backward passes.

Within a compiled function that calls `backward()`, torch.compile would trace the callbacks too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline.kvstore import UsageError
from paceline.torch._private import at_end_of_pass, running_node

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(
    function: Callable[_Arguments, _Result], recursive: bool = True
) -> Callable[_Arguments, _Result]:
    """Keeps torch.compile out of a function, and if `recursive` out of what that calls."""
    disable: Any = torch.compiler.disable
    return cast(Callable[_Arguments, _Result], disable(function, recursive=recursive))


def backward_on_calling_thread() -> AbstractContextManager[None]:
    """Within it, this thread runs its own backward passes, also for tensors on a GPU.

    Autograd would leave those to a thread for each device. Python handles signals only on the main
    thread, so a wait for other workers there would not answer Ctrl-C.
    """
    return torch.autograd.set_multithreading_enabled(False)


def on_gradient(
    parameter: nn.Parameter, callback: Callable[[nn.Parameter], None]
) -> RemovableHandle:
    """Calls back whenever backward has added to `.grad`, even if the parameter is frozen now.

    The script's own hooks may come later and change the gradient: see `AfterHooks`.
    """
    trainable = parameter.requires_grad
    parameter.requires_grad = True
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(untraced(callback))
    parameter.requires_grad = trainable
    return handle


class AfterHooks:
    """Calls back once the script's own hooks have seen the gradient that backward is adding."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._hook = untraced(lambda *_: self.catch_up())
        self._handle: RemovableHandle | None = None

    def request(self) -> None:
        """From the callback of `on_gradient`."""
        node = running_node()
        assert node is not None
        self._handle = node.register_hook(self._hook)

    def catch_up(self) -> None:
        """At the next gradient and after the pass: old releases skip a running node's new hook."""
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
            self._callback()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: calls back just before the user's `backward()` returns."""
    at_end_of_pass(partial(_end_of_pass, callback))


@untraced
def _end_of_pass(callback: Callable[[], None]) -> None:
    outer = running_node()
    if outer is None:
        callback()
        return

    # Reentrant checkpointing runs a pass of its own inside one node of the user's pass.
    def in_outer_pass(_: object) -> None:
        handle.remove()
        after_backward(callback)

    following = next(node for node, _ in outer.next_functions if node is not None)
    handle = following.register_prehook(untraced(in_outer_pass))


def require_trainable(name: str, parameter: nn.Parameter) -> None:
    if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UsageError(
            f"'{name}' is {parameter.dtype}, and gradients are exchanged as float32.\n"
            "  Use float32, bfloat16 or float16 for the parameters that are trained."
        )


def require_no_graph(name: str, gradient: torch.Tensor) -> None:
    if gradient.requires_grad:
        raise UsageError(
            f"the gradient of '{name}' comes from backward(create_graph=True), and the exchange "
            "cannot be differentiated.\n  Use torch.autograd.grad for that pass."
        )


def dense_gradient(name: str, parameter: nn.Parameter) -> torch.Tensor | None:
    """The parameter's gradient, or a dense copy of a sparse one."""
    if (gradient := parameter.grad) is None:
        return None
    require_no_graph(name, gradient)
    return gradient if gradient.layout == torch.strided else gradient.to_dense()
