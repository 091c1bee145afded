"""The settings of local steps."""

import operator
import os
from dataclasses import dataclass

from paceline.kvstore import UsageError

_MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class LocalSteps:
    """For `DistributedOptimizer(local_steps=...)`, where a plain number would not say enough.

    period: the steps in which each weight is exchanged once.
    streams: False exchanges the whole model after each period and waits for it, as DiLoCo does.
    outer_lr, outer_momentum: of the servers' Nesterov step. None means Paceline's choice.
    """

    period: int
    streams: bool = True
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.period, bool) or not hasattr(self.period, "__index__"):
            raise TypeError(f"local_steps must be a whole number, not {self.period!r}")
        if not 1 <= operator.index(self.period) <= _MOST_STEPS:
            raise UsageError(f"local_steps must be from 1 to {_MOST_STEPS}, not {self.period}")

    def __str__(self) -> str:
        return f"every {self.period}" if self == LocalSteps(self.period) else repr(self)


def choose(argument: LocalSteps | int | None) -> LocalSteps | None:
    """The script's own choice goes before the launcher's."""
    if argument is not None:
        return argument if isinstance(argument, LocalSteps) else LocalSteps(argument)
    if not (text := os.environ.get("PACELINE_LOCAL_STEPS", "")):
        return None
    if not text.isdecimal():
        raise UsageError(f"PACELINE_LOCAL_STEPS must be a whole number, not '{text}'")
    return LocalSteps(int(text))
