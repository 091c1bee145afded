"""Four paced workers in sync mode, one at a third of the speed, with and without balanced shares.

An equal share takes a fast worker 0.5 s. In mid-run one of those falls to half its speed. Speeds
are percent of the sum of the paced rates, which no lone worker exceeds. All run on loopback.
"""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.harness.jobs import UNTIMED_STEPS, FinishedJob, launcher, run_job
from bench.harness.options import add_only, positive
from bench.harness.peers import peer_python
from bench.harness.processes import Words
from bench.results.rows import Row, at_least, at_most

BATCH = 128  # the trainer's default
RATE = 256.0  # samples a second
RATES = (RATE, RATE, RATE, RATE / 3)
LATER_RATES = (RATE / 2, RATE, RATE, RATE / 3)
# The log has the speed of each twenty steps. Those that end at 40 and at 80 are timed.
SLOWDOWN_STEP = 42
STEPS = 83
EQUAL_STEPS = UNTIMED_STEPS + 3

# A worker's command: for its two rates, so many steps, and whether it balances.
Worker = Callable[[float, float, int, bool], Words]


def _trainer(programs: Path) -> Worker:
    return lambda rate, later, steps, balances: [
        *(programs / "paceline-worker", "--network", "resnet18", "--benchmark", 1),
        *("--batch-size", BATCH, "--max-steps", steps, "--balance", int(balances)),
        *("--paced-rate", rate, "--paced-changes", f"{SLOWDOWN_STEP}:{later}"),
    ]


def _script(rate: float, later: float, steps: int, balances: bool) -> Words:
    script = Path(__file__).with_name("balance_job.py")
    return [peer_python("torch"), script, BATCH, steps, int(balances), rate, SLOWDOWN_STEP, later]


def _by_rank(worker: Worker, steps: int, balances: bool) -> Words:
    cases = (
        f"{rank}) exec {shlex.join(map(str, worker(rate, later, steps, balances)))};;"
        for rank, (rate, later) in enumerate(zip(RATES, LATER_RATES, strict=True))
    )
    return ["sh", "-c", f"case $PACELINE_RANK in {' '.join(cases)} esac"]


def _figures(job: FinishedJob) -> tuple[float, float, float, float]:
    """The speed and the steps until the last change of shares, before the slowdown and after."""
    speeds = {event["batch"]: event.get("samples_per_sec") for event in job.events("train")}
    changes = [event["shares"] for event in job.events("shares")]
    for change in changes:
        print(f"  from step {change['from_step']}:", *(w["samples"] for w in change["workers"]))
    steps = [change["from_step"] for change in changes]
    first = max((step for step in steps if step < SLOWDOWN_STEP), default=STEPS)
    second = max((step for step in steps if step >= SLOWDOWN_STEP), default=STEPS) - SLOWDOWN_STEP
    return 100 * speeds[40] / sum(RATES), first, 100 * speeds[80] / sum(LATER_RATES), second


def _compare(programs: Path, name: str, worker: Worker, repeats: int) -> Iterator[Row]:
    path = f"PYTHONPATH:{programs.parent / 'python'}"
    start = [*launcher(programs, len(RATES)), "--env", path, "--env", "OMP_NUM_THREADS:1"]
    equal, balanced = [], []
    print(name)
    for _ in range(repeats):
        with run_job(start, *_by_rank(worker, EQUAL_STEPS, False)) as job:
            equal.append(100 * job.summary["samples_per_sec"] / sum(RATES))
        with run_job(start, *_by_rank(worker, STEPS, True)) as job:
            balanced.append(_figures(job))
    speed, settled, later_speed, followed = zip(*balanced, strict=True)
    case = f"{name}, one of four at a third"
    yield Row(case, "%", speed, "equal shares", equal, at_least(95), is_rate=True, paced=True)
    yield Row(case, "steps to settle", settled, target=at_most(20), paced=True)
    case = f"{name}, another falls to half"
    yield Row(case, "%", later_speed, target=at_least(95), paced=True)
    yield Row(case, "steps to settle", followed, target=at_most(20), paced=True)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--repeats", type=positive, default=1, help="runs of each side (1)")
    add_only(parser)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for name, worker in (("trainer, resnet18", _trainer(programs)), ("PyTorch script", _script)):
        if options.only in name:
            yield from _compare(programs, name, worker, options.repeats)
