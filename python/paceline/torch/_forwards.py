"""Follows forward passes, through one hook for all modules.

A hook on the model itself would be copied, pickled and scripted with it.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Listener = Callable[[nn.Module, tuple[Any, ...]], None]


class Forwards:
    def __init__(self) -> None:
        self.compiled = False  # torch.compile has traced a module
        self.listeners: list[Listener] = []
        self._hook: RemovableHandle | None = None

    def listen(self, listener: Listener) -> None:
        """It is called before any module's forward, except within compiled code."""
        if self._hook is None:
            self._hook = nn.modules.module.register_module_forward_pre_hook(_before_forward)
            # It says that the hook also sees the compiled wrapper, which is wanted.
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are glo")
        self.listeners.append(listener)

    def forget(self, listener: Listener) -> None:
        self.listeners.remove(listener)
        if not self.listeners and self._hook is not None:
            self._hook.remove()
            self._hook = None


forwards = Forwards()


def _before_forward(module: nn.Module, arguments: tuple[Any, ...]) -> None:
    if torch.compiler.is_compiling():
        forwards.compiled = True
        return
    for listener in forwards.listeners:
        listener(module, arguments)
