"""PyTorch scripts under `paceline launch`, beside torchrun with Gloo. NCCL is not compared.

Every job has two workers of one thread. All jobs are up at once and take short turns, so that a
machine whose speed drifts treats them alike. The slow link needs root.

Two equal jobs can differ by 1%, so the cost of --observe is also taken where it stands out: the
processor time that all of the job's processes add to a step with next to no arithmetic, as a share
of GPT-2's step, plus the share of the workers' cores that they take while nothing happens.
"""

import socket
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.harness.cpu_time import tree_seconds
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import env_flags, launcher, read_summary
from bench.harness.options import add_only, positive
from bench.harness.peers import TUNED_MALLOC, peer_python, torchrun
from bench.harness.processes import Child, Command, MeasurementError, Words, in_background
from bench.results.rows import Row, below, times

SCRIPT = Path(__file__).with_name("script_job.py")
MODELS = {"gpt2": ("small GPT-2", 10), "resnet18": ("ResNet-18", 2)}  # with the steps of a turn
EMPTY_STEPS = 50
WARM_UP_STEPS = 4
IDLE_SECONDS = 5
MBITS = 500
PEER = "torchrun"
# For each job: the script's way, and the launcher's flags.
Jobs = Mapping[str, tuple[str, Words]]
ON_ONE_HOST: Jobs = {
    PEER: ("ddp", []),
    "unchanged": ("ddp", []),
    "DistributedOptimizer": ("optimizer", []),
    "--observe": ("ddp", ["--observe"]),
}
ON_TWO_HOSTS: Jobs = {
    PEER: ("ddp", []),
    "unchanged": ("ddp", []),
    "--wire-dtype bfloat16": ("ddp", ["--wire-dtype", "bfloat16"]),
}


class Job:
    """Its workers sleep between turns, and end when `close` is called."""

    def __init__(self, listener: socket.socket, children: list[Child]) -> None:
        self.children = children
        listener.settimeout(1)
        while True:
            try:
                connection, _ = listener.accept()
                break
            except TimeoutError:
                self._require_running()
        with connection:
            self._turns = connection.makefile("rw")

    def turn(self, model: str, steps: int) -> float:
        """The milliseconds of a step."""
        print(model, steps, file=self._turns, flush=True)
        if answer := self._turns.readline():
            return 1000 * float(answer)
        self.children[0].wait()
        raise MeasurementError("a job has ended before its last turn")

    def close(self) -> None:
        self._turns.close()

    def _require_running(self) -> None:
        for child in self.children:
            if child.has_ended():
                raise MeasurementError(f"a job has ended before it began:\n{child.wait().output}")


@contextmanager
def start(programs: Path, hosts: Hosts | None, wanted: Jobs) -> Iterator[dict[str, Job]]:
    python = peer_python("frameworks")
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": programs.parent / "python", **TUNED_MALLOC}
    exported = env_flags(variables)
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: Path(folder, str(number)) for number, name in enumerate(wanted)}
        with ExitStack() as stack:
            started = {}
            for name, (way, flags) in wanted.items():
                path = f"{runs[name]}.socket"
                listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
                script = [SCRIPT, path, way]
                launch = [*launcher(programs, 2, hosts), "--out", runs[name], *exported, *flags]
                commands = [Command([*launch, python, *script])]
                if name == PEER:
                    peer = torchrun(python, hosts, script)
                    commands = [Command(c.words, {**c.environment, **TUNED_MALLOC}) for c in peer]
                started[name] = listener, stack.enter_context(in_background(commands))
            jobs = {name: Job(*each) for name, each in started.items()}
            yield jobs
            for job in jobs.values():
                job.close()
        for name in runs.keys() - {PEER}:
            summary = read_summary(runs[name])
            if summary["steps"] == 0 or bool(summary["observed"]) != (name == "--observe"):
                raise MeasurementError(f"the job '{name}' did not run in the way that it should")


def by_turns(jobs: Mapping[str, Job], model: str, steps: int, turns: int) -> dict[str, list[float]]:
    """Each round begins with another job, so that none always follows the same one."""
    names = list(jobs)
    for job in jobs.values():
        job.turn(model, WARM_UP_STEPS)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            figures[name].append(jobs[name].turn(model, steps))
    print(model, ", ".join(f"{n} {statistics.median(ms):.4g} ms" for n, ms in figures.items()))
    return figures


def observing_cost(jobs: Mapping[str, Job], step_ms: float, turns: int) -> Row:
    def busy_ms(name: str, work: Callable[[Job], object]) -> float:
        """For each worker. Gloo's threads spin, for times that vary more than the whole cost."""
        process = jobs[name].children[0].pid
        before = tree_seconds(process, without="gloo")
        work(jobs[name])
        return 1000 * (tree_seconds(process, without="gloo") - before) / 2

    def added_ms(work: Callable[[Job], object]) -> float:
        return busy_ms("--observe", work) - busy_ms(PEER, work)

    added_ms(lambda job: job.turn("empty", EMPTY_STEPS))  # makes the model
    a_step = [added_ms(lambda job: job.turn("empty", EMPTY_STEPS - 1)) for _ in range(turns)]
    a_step = [ms / EMPTY_STEPS for ms in a_step]
    idle = added_ms(lambda _: time.sleep(IDLE_SECONDS)) / (1000 * IDLE_SECONDS)
    print(f"--observe adds {statistics.median(a_step):.3f} ms to a step, and {idle:.2%} when idle")
    costs = [100 * (ms / step_ms + idle) for ms in a_step]
    return Row("cost of --observe", "% of a small GPT-2's step", costs, target=below(1))


def on_one_host(programs: Path, turns: int) -> Iterator[Row]:
    with start(programs, None, ON_ONE_HOST) as jobs:
        timed = {model: by_turns(jobs, model, steps, turns) for model, (_, steps) in MODELS.items()}
        cost = observing_cost(jobs, statistics.median(timed["gpt2"][PEER]), 2 * turns)
    for model, figures in timed.items():
        for name in list(ON_ONE_HOST)[1:]:
            case = f"{MODELS[model][0]}, one host, {name}"
            target = None if name == "--observe" else times(1)
            yield Row(case, "ms a step", figures[name], PEER, figures[PEER], target)
    yield cost


def on_a_slow_link(programs: Path, turns: int) -> Iterator[Row]:
    with make_hosts(2, MBITS) as hosts, start(programs, hosts, ON_TWO_HOSTS) as jobs:
        figures = by_turns(jobs, "resnet18", 2, max(turns // 3, 1))
    for name, target in (("unchanged", times(1)), ("--wire-dtype bfloat16", times(1.5))):
        case = f"ResNet-18, 2 hosts at {MBITS} Mbit/s, {name}"
        yield Row(case, "ms a step", figures[name], PEER, figures[PEER], target)


def add_options(parser: ArgumentParser) -> None:
    add_only(parser)
    parser.add_argument("--turns", type=positive, default=60, help="of each job on one host (60)")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for name, part in (("one host", on_one_host), ("2 hosts", on_a_slow_link)):
        if options.only in name:
            yield from part(programs, options.turns)
