"""A job on loopback whose members are started one by one, so that workers can come and go."""

import re
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from bench.harness.jobs import read_summary
from bench.harness.processes import TIME_LIMIT_SECONDS, MeasurementError, Words, free_port


class ManualJob(ExitStack):
    """A scheduler and a server, and the workers added since. All end with the `with`."""

    def __init__(self, programs: Path, *scheduler_flags: object) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.workers: list[subprocess.Popen[bytes]] = []
        self._programs = programs
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS
        self._lines: list[tuple[float, str]] = []  # the scheduler's, and when each arrived
        self._lines_passed = 0
        self._member_log = self.enter_context((self.folder / "members").open("ab"))
        port = free_port()
        self._address = ["--scheduler", f"127.0.0.1:{port}"]
        place = ["-s", 1, "--port", port, "--out", self.folder / "run"]
        self._scheduler = self._start("scheduler", [*place, *scheduler_flags], subprocess.PIPE)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._start("server", self._address, self._member_log)

    def _start(self, role: str, flags: Words, log: IO[bytes] | int) -> subprocess.Popen[bytes]:
        words = [str(word) for word in (self._programs / f"paceline-{role}", *flags)]
        process = subprocess.Popen(words, stdout=log, stderr=subprocess.STDOUT)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _read(self) -> None:
        for line in self._scheduler.stdout or []:
            self._lines.append((time.monotonic(), line.decode(errors="replace")))

    def _failure(self, what: str) -> MeasurementError:
        members = (self.folder / "members").read_text(encoding="utf-8", errors="replace")
        return MeasurementError(f"{what}:\n{self.output()[-2000:]}{members[-2000:]}")

    def add_worker(self, flags: Words) -> None:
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
