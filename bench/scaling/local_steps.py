"""Paced ResNet-50 with local steps on slow, far links. Needs root.

Four test hosts have 50 Mbit/s each, and are 50 ms apart. A step computes for 0.5 s, and the job has
--local-steps 30 --wire-dtype int4. It takes about four minutes, half of them for the first and the
last weights.

Bytes are what the hosts' interfaces count as sent in all, so every byte of both directions counts
once, with its headers. They are read while the job trains. Sync's are read in the same way on
unshaped links, where it needs fewer headers, since on these a step would take it 26 s.

In the second job one worker has half the speed, and another is killed. The launcher starts that one
again, so the others also serve a joiner. A worker is busy for its steps' computing time, out of
the time from the end of its third step to the end of its last, as the job's trace has them.
"""

import json
import os
import signal
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import UNTIMED_STEPS, Workload, launcher, read_summary
from bench.harness.options import add_only
from bench.harness.processes import Child, Command, MeasurementError, Words, in_background
from bench.results.rows import Row, at_least, times

HOSTS = 4
MBITS = 50
ROUND_TRIP_MS = 50
PERIOD = 30
LOAD = Workload("resnet50", 0.5, wire_type="int4")
SLOW_RANK = 1
KILLED_RANK = 3


def add_options(parser: ArgumentParser) -> None:
    add_only(parser)


@dataclass(frozen=True)
class RunningJob:
    hosts: Hosts
    directory: Path
    child: Child

    def steps(self) -> int:
        with suppress(FileNotFoundError):
            lines = (self.directory / "metrics.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
            for event in map(json.loads, reversed(lines)):
                if event["event"] == "train":
                    return int(event["step"])
        return 0

    def await_step(self, step: int) -> int:
        while (reached := self.steps()) < step:
            if self.child.has_ended():
                raise MeasurementError(f"the job ended early:\n{self.child.wait().output[-2000:]}")
            time.sleep(0.05)
        return reached

    def bytes_a_step(self, first: int, last: int) -> float:
        begin, before = self.await_step(first), self.hosts.bytes_sent()
        end, after = self.await_step(last), self.hosts.bytes_sent()
        return (after - before) / (end - begin)

    def kill_worker(self, host: int) -> None:
        for pid in self.hosts.processes(host):
            with suppress(FileNotFoundError):
                if Path(f"/proc/{pid}/comm").read_text(encoding="utf-8") == "paceline-worker\n":
                    return os.kill(pid, signal.SIGKILL)
        raise MeasurementError(f"host {host} has no worker")


@contextmanager
def running(programs: Path, hosts: Hosts, *words: object) -> Iterator[RunningJob]:
    """After the block the job has ended well, and its directory lasts as long as the hosts."""
    directory = Path(tempfile.mkdtemp(dir=hosts.folder))
    start = [*launcher(programs, HOSTS, hosts), "--out", directory]
    with in_background([Command([*start, *words, "--disp-batches", 1])]) as (child,):
        yield RunningJob(hosts, directory, child)


def sync_bytes_a_step(programs: Path) -> float:
    # Its steps are slow enough for the counters to be read at the same point of two of them.
    flags = Workload(LOAD.network, 1).flags(7)
    with make_hosts(HOSTS) as hosts, running(programs, hosts, "paceline-worker", *flags) as job:
        return job.bytes_a_step(2, 8)


def equal_workers(programs: Path) -> Iterator[Row]:
    case = f"{HOSTS} equal workers"
    words = ["--local-steps", PERIOD, "paceline-worker", *LOAD.flags(3 * PERIOD)]
    with make_hosts(HOSTS, MBITS, ROUND_TRIP_MS) as hosts:
        with running(programs, hosts, *words) as job:
            sent = job.bytes_a_step(PERIOD, 3 * PERIOD)
        summary = read_summary(job.directory)
    print(summary["verdict"]["text"])
    share = 100 * summary["samples_per_sec"] * LOAD.step_seconds / (HOSTS * LOAD.batch)
    yield Row(f"{case}, efficiency", "%", [share], target=at_least(95), paced=True)
    theirs = [sync_bytes_a_step(programs) / 1e6]
    yield Row(f"{case}, traffic", "MB a step", [sent / 1e6], "sync", theirs, times(200))


def step_ends(directory: Path) -> dict[int, list[float]]:
    """By rank, in seconds, for the workers that the job began with."""
    events = json.loads((directory / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    ends = defaultdict(list)
    for event in events:
        # The trace numbers its processes from 1, in the order of their entry.
        if event["name"] == "step" and event["pid"] <= HOSTS:
            ends[event["pid"] - 1].append((event["ts"] + event["dur"]) / 1e6)
    return ends


def mixed_workers(programs: Path) -> Iterator[Row]:
    rate = LOAD.batch / LOAD.step_seconds
    own_rate = f"$((PACELINE_RANK == {SLOW_RANK} ? {rate / 2:g} : {rate:g}))"
    worker: Words = ["sh", "-c", f'exec paceline-worker "$@" --paced-rate {own_rate}', "sh"]
    flags = [*LOAD.flags(16 * PERIOD)]
    del flags[flags.index("--paced-rate") : flags.index("--paced-rate") + 2]
    options = ["--local-steps", PERIOD, "--min-workers", 2, "--trace"]
    with make_hosts(HOSTS, MBITS, ROUND_TRIP_MS) as hosts:
        with running(programs, hosts, *options, *worker, *flags) as job:
            job.await_step(4 * PERIOD)
            job.kill_worker(host=KILLED_RANK + 1)
        ends = step_ends(job.directory)
        summary = read_summary(job.directory)
    print(summary["verdict"]["text"])
    if summary["samples"] != summary["steps"] * LOAD.batch or summary["restarts"]:
        raise MeasurementError("the job restarted, or its steps were not whole batches")
    for rank in sorted(ends.keys() - {KILLED_RANK}):
        timed = ends[rank][UNTIMED_STEPS - 1 :]
        step = LOAD.step_seconds * (2 if rank == SLOW_RANK else 1)
        busy = 100 * step * (len(timed) - 1) / (timed[-1] - timed[0])
        who = "the slow worker" if rank == SLOW_RANK else f"worker {rank}"
        yield Row(
            f"one slow and one killed, {who}", "% busy", [busy], target=at_least(95), paced=True
        )


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    if options.only in f"{HOSTS} equal workers":
        yield from equal_workers(programs)
    if options.only in "one slow and one killed":
        yield from mixed_workers(programs)
