"""Times the sides of a comparison by turns, and the steps of a peer's program."""

import timeit
from collections.abc import Callable, Mapping
from typing import TypeVar

Figure = TypeVar("Figure")


def by_turns(sides: Mapping[str, Callable[[], Figure]], repeats: int) -> dict[str, list[Figure]]:
    """Runs each side once in every turn, so that a machine whose speed drifts treats them alike."""
    figures: dict[str, list[Figure]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            figures[name].append(figure := side())
            print(f"  {name:26}", f"{figure:.5g}" if isinstance(figure, float) else figure)
    return figures


def time_steps(step: Callable[[], object], untimed: int, timed: int) -> list[float]:
    """The milliseconds of each timed step."""
    seconds = timeit.repeat(step, "gc.enable()", number=1, repeat=untimed + timed)
    return [1000 * each for each in seconds[untimed:]]
