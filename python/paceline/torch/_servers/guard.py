"""Keeps a script from using its own optimizer, whose state lies on the servers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import torch

from paceline.kvstore import UsageError


def refuse_state(*_: object) -> NoReturn:
    raise UsageError(
        "optimizer.state lies on the servers.\n  Use state_dict() and load_state_dict()."
    )


class StateOnServers:
    """Lightning walks `items()` before and after training, to move the state to a device."""

    was_walked = False

    def items(self) -> tuple[()]:
        self.was_walked = True
        return ()

    __contains__ = __getitem__ = __iter__ = __len__ = __setitem__ = refuse_state
    clear = get = keys = pop = values = refuse_state


class Guard:
    """Until it is closed, the optimizer refuses its calls, except while the guard is `lifted`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_lifted = False
        self._hooks = [
            optimizer.register_step_pre_hook(partial(self._check, "step")),
            optimizer.register_state_dict_pre_hook(partial(self._check, "state_dict")),
            optimizer.register_load_state_dict_pre_hook(partial(self._check, "load_state_dict")),
        ]

    @contextmanager
    def lifted(self) -> Iterator[None]:
        before, self._is_lifted = self._is_lifted, True
        try:
            yield
        finally:
            self._is_lifted = before

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _check(self, method: str, *_: object) -> None:
        if not self._is_lifted:
            raise UsageError(
                f"{method}() was called on the optimizer inside a DistributedOptimizer, whose "
                "update runs on the servers.\n  Call that of the DistributedOptimizer."
            )
