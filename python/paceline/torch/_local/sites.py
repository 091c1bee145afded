"""How often a script comes to the places at which its ranks may settle their models."""

import inspect
import operator
import traceback
from dataclasses import dataclass

_STRIKES = 2


@dataclass
class Site:
    """A place in the script, with the calls that lead there. Its counts are of visits in a row."""

    steps: list[int]  # of each model, at the latest visit
    next_step_returns: int = 0
    quick_returns: int = 0  # within half a period
    timeouts: int = 0

    @property
    def is_left_alone(self) -> bool:
        """It is a part of every step, as an average of the weights is, or the others never come."""
        return max(self.next_step_returns, self.timeouts) >= _STRIKES

    @property
    def is_frequent(self) -> bool:
        """To settle at each visit takes much of the gain from local steps."""
        return self.quick_returns >= _STRIKES > self.next_step_returns


class Sites:
    def __init__(self, period: int) -> None:
        self._quick_steps = period // 2
        self._sites: dict[int, Site] = {}

    def visit(self, steps: list[int]) -> Site:
        """That of the caller. The model that has taken the most `steps` since tells the gap."""
        frames = traceback.walk_stack(inspect.currentframe())
        place = hash(tuple((frame.f_code, line) for frame, line in frames))
        site = self._sites.setdefault(place, Site(steps))
        before, site.steps = site.steps, steps
        if (gap := max(map(operator.sub, steps, before), default=0)) > 0:
            site.next_step_returns = (site.next_step_returns + 1) * (gap == 1)
            site.quick_returns = (site.quick_returns + 1) * (gap <= self._quick_steps)
        return site
