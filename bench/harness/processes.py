"""Runs the processes of one measurement, and leaves none behind."""

import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

TIME_LIMIT_SECONDS = 900
GRACE_SECONDS = 5

# A command line or a part of one. Each word goes through str().
Words = Sequence[object]


class MeasurementError(Exception):
    """A side of a comparison gave no figure."""


@dataclass(frozen=True)
class Command:
    words: Words
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    output: str
    peak_bytes: int
    seconds: float

    def json(self) -> Any:
        """The last line of the output that is a JSON object, also after a worker's label."""
        lines = re.findall(r"^(?:\[worker [^]]*\] )?(\{.*)", self.output, re.MULTILINE)
        if not lines:
            raise MeasurementError(f"no result was printed:\n{self.output}")
        return json.loads(lines[-1])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def on_cores(count: int) -> Words:
    """Goes before a command, and holds it to the last `count` cores."""
    return ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[-count:]))]


class Child:
    def __init__(self, command: Command, log: IO[str]) -> None:
        self._words = [str(word) for word in command.words]
        self._log = log
        self._start = time.monotonic()
        environment = {**os.environ, **command.environment}
        try:
            self._process = subprocess.Popen(
                self._words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except OSError as error:
            raise MeasurementError(f"cannot start {self._words[0]}: {error.strerror}") from error

    @property
    def pid(self) -> int:
        return self._process.pid

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def wait(self) -> Outcome:
        _, status, usage = os.wait4(self._process.pid, 0)
        seconds = time.monotonic() - self._start
        self._process.returncode = code = os.waitstatus_to_exitcode(status)
        self._log.seek(0)
        output = self._log.read()
        if code != 0:
            name = shlex.join(self._words)
            raise MeasurementError(f"{name} ended with status {code}:\n{output[-2000:]}")
        return Outcome(output, usage.ru_maxrss * 1024, seconds)

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


@contextmanager
def in_background(commands: Sequence[Command]) -> Iterator[list[Child]]:
    """The processes run within the block. After it they must end by themselves, and well."""
    with ExitStack() as stack:
        children = [_start(command, stack) for command in commands]
        yield children
        for child in children:
            child.wait()


def _start(command: Command, stack: ExitStack) -> Child:
    log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    child = Child(command, log)
    stack.callback(child.stop)
    return child


def run_together(commands: Sequence[Command]) -> Outcome:
    """Runs all commands at once, and returns the first one's outcome once all have succeeded."""
    with futures.ThreadPoolExecutor(len(commands)) as pool, ExitStack() as stack:
        ends = [pool.submit(_start(command, stack).wait) for command in commands]
        ended, running = futures.wait(ends, TIME_LIMIT_SECONDS, futures.FIRST_EXCEPTION)
        for end in ended:
            end.result()  # raises the failure that cut the wait short
        if running:
            raise MeasurementError(f"no result within {TIME_LIMIT_SECONDS} s")
        return ends[0].result()


def run(*words: object, **environment: str) -> Outcome:
    return run_together([Command(words, environment)])
