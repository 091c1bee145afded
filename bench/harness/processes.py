"""Runs the processes of one measurement, and leaves none behind."""

import json
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

BENCH = Path(__file__).resolve().parents[1]
BUILD = BENCH.parent / "build"
FASHION_MNIST = Path(os.environ.get("PACELINE_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TIME_LIMIT_SECONDS = 900
GRACE_SECONDS = 5

# Has glibc keep freed memory, and so saves a peer that allocates at every step its page faults.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


class MeasurementError(Exception):
    """A side of a comparison gave no figure."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str | int | Path]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    output: str
    peak_bytes: int
    seconds: float

    def json(self) -> Any:
        """The last line of the output that is a JSON object."""
        lines = [line for line in self.output.splitlines() if line.startswith("{")]
        if not lines:
            raise MeasurementError(f"no result was printed:\n{self.output}")
        return json.loads(lines[-1])


def peer_python(peer: str) -> Path:
    return BENCH.parent / ".peers" / peer / "bin/python"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def on_cores(count: int, *words: str | int | Path) -> list[str | int | Path]:
    """The command, held to the last `count` cores."""
    cores = sorted(os.sched_getaffinity(0))[-count:]
    return ["taskset", "-c", ",".join(map(str, cores)), *words]


class _Child:
    def __init__(self, command: Command, log: IO[str]) -> None:
        words = [str(word) for word in command.words]
        self._name = shlex.join(words)
        self._log = log
        self.outcome: Outcome | None = None
        self._start = time.monotonic()
        try:
            self._process = subprocess.Popen(
                words,
                env={**os.environ, **command.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            raise MeasurementError(f"cannot start {words[0]}: {error.strerror}") from error

    def poll(self) -> Outcome | None:
        if self.outcome is None:
            pid, status, usage = os.wait4(self._process.pid, os.WNOHANG)
            if pid == 0:
                return None
            self._process.returncode = code = os.waitstatus_to_exitcode(status)
            self._log.seek(0)
            output = self._log.read()
            if code != 0:
                raise MeasurementError(f"{self._name} ended with status {code}:\n{output[-2000:]}")
            self.outcome = Outcome(output, usage.ru_maxrss * 1024, time.monotonic() - self._start)
        return self.outcome

    def wait(self, seconds: float) -> None:
        """Returns early if the process ends, so that its time is exact."""
        if self.outcome is not None:
            time.sleep(seconds)
            return
        descriptor = os.pidfd_open(self._process.pid)
        select.select([descriptor], [], [], seconds)
        os.close(descriptor)

    def stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)
        try:
            self._process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def run_together(commands: Sequence[Command]) -> Outcome:
    """Runs all commands at once, and returns the first one's outcome once all have succeeded."""
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    with ExitStack() as stack:
        children = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            children.append(_Child(command, log))
            stack.callback(children[-1].stop)
        while time.monotonic() < deadline:
            first, *others = [child.poll() for child in children]
            if first and all(others):
                return first
            children[0].wait(0.2)
    raise MeasurementError(f"no result within {TIME_LIMIT_SECONDS} s")


def peer_runs(peer: str, module: str) -> bool:
    try:
        run_together([Command([peer_python(peer), "-c", f"import {module}"])])
    except MeasurementError as error:
        print(f"{module} cannot run here, so nothing is compared with it: {error}")
        return False
    return True


def run_benchmark(main: Callable[[], int]) -> NoReturn:
    """Exits with the status that `main` gives. A signal unwinds it, which stops its processes."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        sys.exit(main())
    except MeasurementError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
