"""The resident memory of the processes of a job on this machine, as the kernel counts it."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench.harness.processes import Child

# The kernel keeps 15 letters of a program's name.
SCHEDULER, SERVER, PYTHON = "paceline-schedu", "paceline-server", "python"
STATUS = re.compile(r"Name:\s+(\S+).*VmHWM:\s+(\d+).*VmRSS:\s+(\d+)", re.DOTALL)


class Member(NamedTuple):
    pid: int
    program: str
    peak_bytes: int
    bytes_now: int


def members_of(parent: int) -> Iterator[Member]:
    """All processes below that one."""
    children = []
    with suppress(OSError):
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    for child in children:
        with suppress(OSError):
            if found := STATUS.search(Path(f"/proc/{child}/status").read_text()):
                yield Member(int(child), found[1], 1024 * int(found[2]), 1024 * int(found[3]))
        yield from members_of(int(child))


def peaks_until_end(launcher: Child) -> dict[str, list[int]]:
    """Waits for the job. For each program, gives the peak bytes of each of its processes."""
    last: dict[int, Member] = {}
    while not launcher.has_ended():
        last |= {member.pid: member for member in members_of(launcher.pid)}
        time.sleep(0.02)
    peaks = defaultdict(list)
    for member in last.values():
        peaks[member.program].append(member.peak_bytes)
    return dict(peaks)
