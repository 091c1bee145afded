"""What a benchmark yields: rows of figures, each beside a peer's or held to a target."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    text: str
    met_by: Callable[["Row"], bool]


@dataclass(frozen=True)
class Row:
    """One quantity, with a figure from each repeat. A peer that could not run has none.

    Rows with the same `case` and `unit` set the same figures beside several peers.
    """

    case: str
    unit: str
    ours: Sequence[float]
    peer: str = ""
    theirs: Sequence[float] = ()
    target: Target | None = None
    is_rate: bool = False  # otherwise a cost, where less is better
    paced: bool = False
    setup: str = ""  # the peer's name and version, and after a comma how it was run
    average: Callable[[Sequence[float]], float] = statistics.median

    @property
    def value(self) -> float:
        return self.average(self.ours)

    @property
    def peer_value(self) -> float:
        return self.average(self.theirs)

    @property
    def ratio(self) -> float:
        """How many times better Paceline is than the peer."""
        return self.value / self.peer_value if self.is_rate else self.peer_value / self.value

    @property
    def result(self) -> str:
        if self.peer and not self.theirs:
            return "NOT RUN"
        if self.target is None:
            return ""
        return "met" if self.target.met_by(self) else "MISSED"


def times(ratio: float) -> Target:
    return Target(f">= {ratio:g}x", lambda row: row.ratio >= ratio)


def at_most_times(factor: float) -> Target:
    return Target(f"at most {factor:g} times that", lambda row: row.ratio * factor >= 1)


def within(share: float) -> Target:
    return Target(f"within {share:.0%}", lambda row: abs(row.ratio - 1) <= share)


def points_lost(most: float) -> Target:
    return Target(f"at most {most:g} lower", lambda row: row.value >= row.peer_value - most)


def at_least(bound: float) -> Target:
    return Target(f">= {bound:g}", lambda row: row.value >= bound)


def at_most(bound: float) -> Target:
    return Target(f"<= {bound:g}", lambda row: row.value <= bound)


def below(bound: float) -> Target:
    return Target(f"< {bound:g}", lambda row: row.value < bound)


def check(case: str, what: str, passed: bool) -> Row:
    """Something that must hold in a paced job, and has no figure."""
    return Row(case, f"{what} (1 is yes)", [float(passed)], target=at_least(1), paced=True)


def figure(value: float) -> str:
    """With three significant digits, or all that stand before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def table(rows: Sequence[Row]) -> str:
    """For the terminal, with the range of each figure."""

    def spread(row: Row, figures: Sequence[float]) -> str:
        if len(set(figures)) < 2:
            return "".join(map(figure, figures[:1]))
        return f"{figure(row.average(figures))} ({figure(min(figures))}-{figure(max(figures))})"

    lines = [["Case", "Paceline", "Beside", "Ratio", "Target", "Result"]]
    for row in rows:
        case = f"{row.case}{', paced' if row.paced else ''}, {row.unit}"
        beside = [
            f"{row.peer} {spread(row, row.theirs)}",
            f"{row.ratio:.3g}x" if row.theirs else "",
        ]
        target = row.target.text if row.target else ""
        lines.append([case, spread(row, row.ours), *beside, target, row.result])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
