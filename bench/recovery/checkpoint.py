"""How long a checkpoint delays paced training. Needs root.

Each layout runs twice, with and without checkpoints. The delay is the difference in the time from
the third step to the last, by the scheduler's clock, divided by the checkpoints taken in between.
It must be less than a step.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from bench.harness.hosts import make_hosts
from bench.harness.jobs import UNTIMED_STEPS, Workload, launcher, run_job
from bench.harness.options import positive
from bench.harness.processes import MeasurementError, Words, run
from bench.results.rows import Row, below, check

PERIOD = 5  # steps between checkpoints
SLOW_MBITS = 100


def time_steps(start: Words, worker: Words, count: int, saving: bool) -> list[float]:
    """The milliseconds of each timed step."""
    flags = ["--keep-checkpoints", count + 2 if saving else 0]
    flags += ["--checkpoint-steps", PERIOD] if saving else []
    with run_job(start, *flags, *worker, "--disp-batches", 1) as job:
        ends = [line["seconds"] for line in job.events("train")]
        wanted = [job.directory / f"checkpoints/step-{PERIOD * (n + 1):08}" for n in range(count)]
        if len(ends) != (count + 1) * PERIOD or any(path.exists() != saving for path in wanted):
            raise MeasurementError("the job did not take the steps and checkpoints asked for")
        if saving:
            size = sum(file.stat().st_size for file in wanted[0].glob("*"))
            print(f"A checkpoint has {size / 1e6:.0f} MB")
    return [1000 * (end - begin) for begin, end in pairwise(ends[UNTIMED_STEPS - 1 :])]


def cross_slow_link(programs: Path, workload: Workload) -> Row:
    """Saves and resumes over a link that takes many timeouts to carry a checkpoint."""
    with make_hosts(2, mbits=SLOW_MBITS) as hosts:
        launch = [*hosts.on(1), programs / "paceline", "launch", "-n", 1, *hosts.launch_flags([2])]
        launch += ["--timeout", 2, "--start-timeout", 60, "--out", hosts.folder / "run"]
        launch += ["--resume", "auto", "--checkpoint-steps", 1000, "paceline-worker"]
        for steps in (1, 2):
            output = run(*launch, *workload.flags(steps)).output
            news = [line for line in output.splitlines() if line.startswith(("Resuming", "Saved"))]
            if len(news) != steps:
                raise MeasurementError(f"the job did not save and resume:\n{output}")
            print(*news, sep="\n")
    return check(f"a link of {SLOW_MBITS} Mbit/s", "saved and resumed", True)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--network", default="resnet50")
    parser.add_argument("--step-seconds", type=float, default=0.5)
    parser.add_argument("--checkpoints", type=positive, default=3)
    for flag, about in {
        "--no-hosts": "leave out the test hosts, and so need no root",
        "--slow-link": f"only check that --timeout 2 saves and resumes at {SLOW_MBITS} Mbit/s",
    }.items():
        parser.add_argument(flag, dest="only", action="store_const", const=flag, help=about)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    workload, count = Workload(options.network, options.step_seconds), options.checkpoints
    if options.only == "--slow-link":
        yield cross_slow_link(programs, workload)
        return

    def compare(case: str, start: Words, *program: str) -> Iterator[Row]:
        # The last checkpoint has a whole period to be written in.
        worker = [*program, *workload.flags((count + 1) * PERIOD - UNTIMED_STEPS)]
        plain, saving = (time_steps(start, worker, count, each) for each in (False, True))
        delay, target = (sum(saving) - sum(plain)) / count, below(1000 * workload.step_seconds)
        yield Row(f"{case}, delay", "ms", [delay], target=target, paced=True)
        yield Row(f"{case}, longest step", "ms", [max(saving)], "usual step", plain, paced=True)

    yield from compare("1 worker alone", [programs / "paceline-worker"])
    launched = [*launcher(programs, 2), "-s", 2]
    yield from compare("2 workers and 2 servers on one host", launched, "paceline-worker")
    if options.only != "--no-hosts":
        with make_hosts(2) as hosts:
            launched = [*launcher(programs, 2, hosts), "-s", 2]
            yield from compare("the same on two unshaped hosts", launched, "paceline-worker")
