"""Where the time of this machine's cores has gone."""

import contextlib
import os
from collections import defaultdict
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


def tree_seconds(root: int, without: str) -> float:
    """The processor time of a process and of all below it, in the threads that are alive now.

    Threads that have `without` in their names are left out.
    """
    children: defaultdict[int, list[int]] = defaultdict(list)
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(file.read_bytes().rpartition(b")")[2].split()[1])
            children[parent].append(int(file.parent.name))
    tree = [root]
    for process in tree:
        tree += children[process]
    threads = [thread for process in tree for thread in Path(f"/proc/{process}/task").iterdir()]
    counted = [thread for thread in threads if without not in (thread / "comm").read_text()]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in counted) / 1e9
