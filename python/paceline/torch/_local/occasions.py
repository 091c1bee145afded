"""Sees the calls by which a script turns from training a model to using it."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn


class Listener(Protocol):
    def before_evaluation(self, module: nn.Module) -> None: ...

    def before_saving(self, module: nn.Module) -> None: ...

    def before_writing(self, tensors: list[torch.Tensor]) -> None:
        """By `torch.save`, after `before_saving` for any module that it is given."""

    def before_loading(self, module: nn.Module) -> None: ...

    def before_barrier(self) -> None:
        """Or before anything else that all ranks come to."""

    def before_exit(self, has_failed: bool) -> None:
        """By `sys.exit`, which the script may yet catch."""


_listeners: list[Listener] = []
os.register_at_fork(after_in_child=_listeners.clear)


def listen(listener: Listener) -> Callable[[], None]:
    """To the main thread's calls. Returns the way to stop that."""
    _wrap_all()
    _listeners.append(listener)
    return functools.partial(_listeners.remove, listener)


def precede(owner: Any, name: str, tell: Callable[..., None]) -> None:
    """From now on, `tell` gets a listener and the arguments before each call of that function."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_main_thread():
            for listener in _listeners:
                tell(listener, *arguments, **keywords)
        return function(*arguments, **keywords)

    setattr(owner, name, watched)


def on_barrier(listener: Listener, /, *_: Any, **__: Any) -> None:
    listener.before_barrier()


@functools.cache
def _wrap_all() -> None:
    precede(nn.Module, "train", _on_train)
    precede(nn.Module, "state_dict", _on_state_dict)
    precede(nn.Module, "load_state_dict", _on_load)
    precede(torch, "save", _on_save)
    precede(sys, "exit", _on_exit)
    for name in ("barrier", "monitored_barrier", "destroy_process_group") * dist.is_available():
        precede(dist, name, on_barrier)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_train(listener: Listener, module: nn.Module, /, mode: bool = True) -> None:
    if not mode:
        listener.before_evaluation(module)


def _on_state_dict(listener: Listener, module: nn.Module, /, *_: Any, **keywords: Any) -> None:
    if not keywords.get("prefix"):  # which a parent gives
        listener.before_saving(module)


def _on_load(listener: Listener, module: nn.Module, /, *_: Any, **__: Any) -> None:
    listener.before_loading(module)


def _on_save(listener: Listener, /, obj: object = None, *_: Any, **__: Any) -> None:
    tensors: list[torch.Tensor] = []
    for each in _values_in(obj, depth=2):
        if isinstance(each, nn.Module):
            listener.before_saving(each)
            tensors += each.parameters()
        elif isinstance(each, torch.Tensor):
            tensors.append(each)
    listener.before_writing(tensors)


def _values_in(thing: object, depth: int) -> Iterator[object]:
    if depth > 0 and isinstance(thing, Mapping):
        for each in thing.values():
            yield from _values_in(each, depth - 1)
    else:
        yield thing


def _on_exit(listener: Listener, status: object = None, /) -> None:
    listener.before_exit(status not in (None, 0))
