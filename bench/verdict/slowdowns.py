"""Ways to slow a real server or real files down."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from bench.harness.processes import MeasurementError

# A server competes for a core at a low priority, or is often stopped.
Starvation = Literal["crowded", "stopped"]


def _descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (task / "children").read_text().split()):
                yield child
                yield from _descendants(child)


def _own_server(rank: int) -> int | None:
    for pid in _descendants(os.getpid()):
        with suppress(OSError):
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            name = Path(f"/proc/{pid}/comm").read_text().strip()
            if name == "paceline-server" and f"PACELINE_RANK={rank}".encode() in variables:
                return pid
    return None


def _crowd(pid: int, over: threading.Event) -> None:
    core = max(os.sched_getaffinity(0))
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    with subprocess.Popen(["taskset", "-c", str(core), sys.executable, "-c", spin]) as rival:
        try:
            while not over.wait(0.1):
                with suppress(OSError):
                    for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                        os.sched_setaffinity(thread, {core})
                        os.setpriority(os.PRIO_PROCESS, thread, 19)
        finally:
            rival.kill()


def _stop_often(pid: int, over: threading.Event) -> None:
    server = os.pidfd_open(pid)
    with suppress(ProcessLookupError):
        while not over.wait(0.006):
            signal.pidfd_send_signal(server, signal.SIGSTOP)
            time.sleep(0.07)
            signal.pidfd_send_signal(server, signal.SIGCONT)
    os.close(server)


@contextmanager
def starving(rank: int, how: Starvation) -> Iterator[None]:
    """Hinders the server of that rank among this process's descendants, once it has started."""
    over = threading.Event()

    def starve() -> None:
        while not over.wait(0.05):
            if (pid := _own_server(rank)) is not None:
                return (_crowd if how == "crowded" else _stop_often)(pid, over)

    thread = threading.Thread(target=starve)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def slow_copy(folder: Path, milliseconds: float, megabytes: float) -> Iterator[Path]:
    """The folder's files, with that delay for each read and that many megabytes a second."""
    with tempfile.TemporaryDirectory() as mount_point:
        words = [
            Path(__file__).with_name("slow_files.py"),
            folder,
            mount_point,
            milliseconds,
            megabytes,
        ]
        with subprocess.Popen(["/usr/bin/python3", *map(str, words)]) as files:
            while not os.path.ismount(mount_point):
                if files.poll() is not None:
                    raise MeasurementError("slow files need root and python3-fusepy")
                time.sleep(0.02)
            try:
                yield Path(mount_point)
            finally:
                subprocess.run(["umount", "--lazy", mount_point], check=False)
