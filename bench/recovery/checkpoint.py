#!/usr/bin/env python3
"""How long a checkpoint delays paced training. Fails if that is a step's time or more.

Each layout runs twice, with and without checkpoints. The delay is the difference in the time from
the third step to the last, by the scheduler's clock, divided by the checkpoints taken in between.
The layout on two test hosts needs root.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bench.harness.hosts import Words, make_hosts
from bench.harness.jobs import read_events
from bench.harness.processes import BUILD, Command, MeasurementError, run_benchmark, run_together
from bench.scaling.paced_peers import UNTIMED_STEPS, Workload

PERIOD = 5  # steps between checkpoints
SLOW_MBITS = 100
# Makes a job's command from the flags for its run directory, and those for its workers.
Layout = Callable[[Words, Words], Command]


@dataclass(frozen=True)
class Timing:
    steps: list[float]  # seconds
    checkpoint_bytes: int


def time_steps(layout: Layout, workload: Workload, count: int, saving: bool) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        recovery: Words = ["--out", out, "--keep-checkpoints", count + 2 if saving else 0]
        recovery += ["--checkpoint-steps", PERIOD] if saving else []
        # The last checkpoint has a whole period to be written in.
        steps = (count + 1) * PERIOD - UNTIMED_STEPS
        run_together([layout(recovery, [*workload.flags(steps), "--disp-batches", 1])])
        ends = [line["seconds"] for line in read_events(out, "train")][UNTIMED_STEPS - 1 :]
        wanted = [out / f"checkpoints/step-{PERIOD * (n + 1):08}" for n in range(count)]
        if len(ends) != steps + 1 or any(path.exists() != saving for path in wanted):
            raise MeasurementError("the job did not take the steps and checkpoints asked for")
        size = sum(file.stat().st_size for file in wanted[0].glob("*"))
        return Timing([end - start for start, end in pairwise(ends)], size)


def measure(name: str, layout: Layout, workload: Workload, count: int) -> bool:
    plain = time_steps(layout, workload, count, saving=False)
    saving = time_steps(layout, workload, count, saving=True)
    step = sum(plain.steps) / len(plain.steps)
    delay = (sum(saving.steps) - sum(plain.steps)) / count
    print(
        f"| {name} | {saving.checkpoint_bytes / 1e6:.0f} MB | {step * 1000:.0f} ms "
        f"| {max(saving.steps) * 1000:.0f} ms | {delay * 1000:.0f} ms | {delay / step:.2f} |",
        flush=True,
    )
    return delay < workload.step_seconds


def cross_slow_link(programs: Path, workload: Workload) -> None:
    """Saves and resumes over a link that takes many timeouts to carry a checkpoint."""
    with make_hosts(2, mbits=SLOW_MBITS) as hosts, tempfile.TemporaryDirectory() as out:
        launch: Words = [programs / "paceline", "launch", "-n", 1, *hosts.launch_flags([2])]
        launch += ["--timeout", 2, "--start-timeout", 60, "--out", out, "--resume", "auto"]
        launch += ["--checkpoint-steps", 1000, "paceline-worker"]
        for steps in (1, 2):
            output = run_together([hosts.on(1, Command([*launch, *workload.flags(steps)]))]).output
            news = [line for line in output.splitlines() if line.startswith(("Resuming", "Saved"))]
            if len(news) != steps:
                raise MeasurementError(f"the job did not save and resume:\n{output}")
            print(*news, sep="\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--network", default="resnet50")
    parser.add_argument("--step-seconds", type=float, default=0.5)
    parser.add_argument("--checkpoints", type=int, default=3)
    parser.add_argument("--no-hosts", action="store_true", help="leave out the test hosts")
    parser.add_argument(
        "--slow-link",
        action="store_true",
        help=f"only check that a job with --timeout 2 saves and resumes at {SLOW_MBITS} Mbit/s",
    )
    options = parser.parse_args()
    programs = options.build.resolve() / "bin"
    workload = Workload(options.network, options.step_seconds)
    if options.slow_link:
        cross_slow_link(programs, workload)
        return 0

    def alone(recovery: Words, flags: Words) -> Command:
        return Command([programs / "paceline-worker", *recovery, *flags])

    def launched(recovery: Words, flags: Words) -> Command:
        launch: Words = [programs / "paceline", "launch", "-n", 2, "-s", 2]
        return Command([*launch, *recovery, "paceline-worker", *flags])

    print("| Paced job | Checkpoint | Step | Longest with checkpoints | Delay | In steps |")
    print("|---|---|---|---|---|---|")
    passed = [
        measure("1 worker alone", alone, workload, options.checkpoints),
        measure("2 workers and 2 servers on one host", launched, workload, options.checkpoints),
    ]
    if not options.no_hosts:
        with make_hosts(2) as hosts:

            def spread(recovery: Words, flags: Words) -> Command:
                return hosts.on(1, launched([*hosts.launch_flags(), *recovery], flags))

            name = "the same on two hosts, unshaped link"
            passed.append(measure(name, spread, workload, options.checkpoints))
    if not all(passed):
        sys.exit("error: a checkpoint delays training by a step or more")
    return 0


if __name__ == "__main__":
    run_benchmark(main)
