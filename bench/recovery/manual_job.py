"""A job on loopback whose members are started one by one, so that workers can come and go."""

import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from bench.harness.jobs import read_summary
from bench.harness.processes import TIME_LIMIT_SECONDS, MeasurementError, free_port

Flags = Sequence[str | int | float | Path]


class HandJob:
    """A scheduler and a server, and the workers added since. All end with `stack`."""

    def __init__(self, programs: Path, stack: ExitStack, scheduler_flags: Flags) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.workers: list[subprocess.Popen[bytes]] = []
        self._programs, self._stack = programs, stack
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS
        self._lines: list[tuple[float, str]] = []  # the scheduler's, and when each arrived
        self._lines_passed = 0
        self._member_log = stack.enter_context((self.folder / "members").open("ab"))
        port = free_port()
        self._address = ["--scheduler", f"127.0.0.1:{port}"]
        place: Flags = ["-s", 1, "--port", port, "--out", self.folder / "run"]
        self._scheduler = self._start("scheduler", [*place, *scheduler_flags], subprocess.PIPE)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._start("server", self._address, self._member_log)

    def _start(self, role: str, flags: Flags, log: IO[bytes] | int) -> subprocess.Popen[bytes]:
        words = [str(word) for word in (self._programs / f"paceline-{role}", *flags)]
        process = subprocess.Popen(words, stdout=log, stderr=subprocess.STDOUT)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _read(self) -> None:
        for line in self._scheduler.stdout or []:
            self._lines.append((time.monotonic(), line.decode(errors="replace")))

    def _failure(self, what: str) -> MeasurementError:
        members = (self.folder / "members").read_text(encoding="utf-8", errors="replace")
        return MeasurementError(f"{what}:\n{self.output()[-2000:]}{members[-2000:]}")

    def add_worker(self, flags: Flags) -> None:
        self.workers.append(self._start("worker", [*self._address, *flags], self._member_log))

    def output(self) -> str:
        """The scheduler's, so far."""
        return "".join(line for _, line in self._lines)

    def runs(self) -> bool:
        if time.monotonic() > self._deadline:
            raise self._failure(f"no result within {TIME_LIMIT_SECONDS} s")
        return self._reader.is_alive()

    def await_line(self, pattern: str) -> float:
        """The `time.monotonic()` at which the scheduler's next line with that pattern arrived."""
        while True:
            running = self.runs()
            for moment, line in self._lines[self._lines_passed :]:
                self._lines_passed += 1
                if re.search(pattern, line):
                    return moment
            if not running:
                raise self._failure(f"the job ended without a line with '{pattern}'")
            time.sleep(0.01)

    def summary(self) -> Any:
        """Waits for the end."""
        while self.runs():
            time.sleep(0.1)
        if self._scheduler.wait() != 0:
            raise self._failure("the job failed")
        return read_summary(self.folder / "run")


@contextmanager
def start_job(programs: Path, *scheduler_flags: str | int) -> Iterator[HandJob]:
    with ExitStack() as stack:
        yield HandJob(programs, stack, scheduler_flags)
