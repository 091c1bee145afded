"""Where the time of this machine's cores has gone since it started."""

import os
from pathlib import Path


def _seconds() -> list[float]:
    """User, nice, system, idle, waiting for a disk, interrupts, soft interrupts and stolen."""
    ticks = Path("/proc/stat").read_text(encoding="utf-8").split()[1:9]
    return [int(count) / os.sysconf("SC_CLK_TCK") for count in ticks]


def busy_seconds() -> float:
    """Of all cores, in programs, the kernel and its interrupts."""
    seconds = _seconds()
    return sum(seconds[:3]) + sum(seconds[5:7])


def stolen_seconds() -> float:
    """For which a virtual machine's average core was ready to run, and its host ran another."""
    return _seconds()[7] / (os.cpu_count() or 1)
