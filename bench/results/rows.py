"""The table that a run of the benchmarks ends with."""

import os
import platform
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    ratio: float
    strict: bool = False

    def met_by(self, ratio: float) -> bool:
        return ratio > self.ratio if self.strict else ratio >= self.ratio

    def __str__(self) -> str:
        return f"{'>' if self.strict else '>='} {self.ratio:g}x"


@dataclass(frozen=True)
class Row:
    """One quantity, with a figure from each repeat. The peer has none if it could not run."""

    what: str
    unit: str
    ours: Sequence[float]
    peer: str
    theirs: Sequence[float]
    target: Target | None = None
    is_rate: bool = False  # otherwise a cost, where less is better

    @property
    def ratio(self) -> float:
        """How many times better Paceline's median is."""
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return ratio if self.is_rate else 1 / ratio

    @property
    def verdict(self) -> str:
        if not self.theirs:
            return "NOT RUN"
        if self.target is None:
            return ""
        return "met" if self.target.met_by(self.ratio) else "MISSED"

    def cells(self) -> list[str]:
        return [
            f"{self.what}, {self.unit}",
            _summary(self.ours),
            f"{self.peer} {_summary(self.theirs)}",
            f"{self.ratio:.3g}x" if self.theirs else "",
            str(self.target or ""),
            self.verdict,
        ]


def _summary(figures: Sequence[float]) -> str:
    if not figures:
        return ""
    median = statistics.median(figures)
    digits = 0 if median >= 100 else 1 if median >= 20 else 2
    text = f"{median:.{digits}f}"
    if min(figures) == max(figures):
        return text
    return f"{text} ({min(figures):.{digits}f}-{max(figures):.{digits}f})"


def hardware() -> str:
    cpus = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpus, re.MULTILINE)
    vectors = " with AVX-512" if "avx512f" in cpus else " with AVX2" if "avx2" in cpus else ""
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}{vectors}, {cores} cores, {gib:.0f} GiB"


def table(rows: Sequence[Row]) -> str:
    """As Markdown, with its columns aligned."""
    lines = [["Median (range)", "Paceline", "Beside", "Ratio", "Target", "Result"]]
    lines += [row.cells() for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
