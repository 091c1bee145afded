"""A real transformer with local steps on slow, distant links, beside torchft's DiLoCo. Needs root.

Four test hosts have 50 Mbit/s each and round trips of 50 ms, and both systems exchange each weight
once in 30 steps. The model has 6 layers of width 192, and trains with AdamW. The hosts share this
machine's cores, so the batch is small. The lead depends on the ratio of transfer to compute, which
is given too: the time that a float32 all-reduce of the model needs at the link's rate, over that of
30 steps with no exchange. Where it is well below 1, torchft hides its transfer as well.

Paceline  `launch --local-steps 30 --wire-dtype int4`, with DistributedOptimizer. It encrypts.
torchft   A replica group on each host, over Gloo, with one bucket for each fragment. It cannot
          quantise on a CPU. It runs with each of a few numbers of fragments, each time with the
          longest delay that it allows, and the fastest counts, whatever that does to its loss.
"""

import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import ROOT
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import env_flags, launcher, run_job
from bench.harness.options import positive
from bench.harness.peers import TUNED_MALLOC, lighthouse, peer_program, version_of
from bench.harness.processes import Command, MeasurementError, Words, run_together
from bench.results.rows import Row, times

JOB = "training.diloco_job"
WORKERS, PERIOD, MBITS, ROUND_TRIP_MS = 4, 30, 50, 50
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0", **TUNED_MALLOC}


def run_paceline(programs: Path, hosts: Hosts, arguments: Words) -> Any:
    variables = {**VARIABLES, "PYTHONPATH": f"{ROOT}:{programs.parent / 'python'}"}
    flags = ["--local-steps", PERIOD, "--wire-dtype", "int4"]
    flags += env_flags(variables)
    script = [*peer_program("torch", JOB), *arguments, "paceline"]
    with run_job(launcher(programs, WORKERS, hosts), *flags, *script) as job:
        return job.outcome.json()


def run_torchft(hosts: Hosts, arguments: Words, fragments: int) -> Any:
    script = [*peer_program("torchft", JOB), *arguments, "torchft"]
    with lighthouse(hosts.on(1), hosts.address(1), WORKERS) as address:
        setting = [address, fragments, PERIOD // fragments - 1]
        workers = [
            Command(
                [*hosts.on(rank + 1), *script, rank, hosts.address(rank + 1), *setting],
                {**VARIABLES, "PYTHONPATH": str(ROOT)},
            )
            for rank in range(WORKERS)
        ]
        return run_together(workers).json()


def step_ms(name: str, figures: Any) -> list[float]:
    """In each timed period."""
    steps = [1000 * seconds / PERIOD for seconds in figures["seconds"]]
    first, last = figures["losses"]
    print(f"{name}: {statistics.mean(steps):.1f} ms a step, and loss {first:.2f} to {last:.2f}")
    return steps


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--periods", type=positive, default=5, help="that are timed (5)")
    parser.add_argument(
        "--sequences", type=positive, nargs="+", default=[1, 2], help="of 32 tokens a batch (1 2)"
    )
    parser.add_argument(
        "--fragments", type=int, nargs="+", choices=[1, 2, 3, 6], default=[1, 3], help="torchft's"
    )


def compare(programs: Path, options: Namespace, sequences: int) -> Iterator[Row]:
    arguments = [options.periods, sequences]
    with make_hosts(WORKERS, MBITS, ROUND_TRIP_MS) as hosts:
        figures = run_paceline(programs, hosts, arguments)
        ours = step_ms("Paceline", figures)
        peers = {
            count: step_ms(f"torchft, fragments: {count}", run_torchft(hosts, arguments, count))
            for count in options.fragments
        }
    if not figures["losses"][1] < figures["losses"][0]:
        raise MeasurementError("the model has not learnt under Paceline")
    best = min(peers, key=lambda count: sum(peers[count]))
    setup = (
        f"{version_of('torchft')}, DiLoCo in float32 since it cannot quantise on a CPU, at the "
        f"fastest of its settings: fragments {best} and delay {PERIOD // best - 1}"
    )
    case = f"transformer of {figures['parameters'] / 1e6:.1f} M, {figures['tokens']} tokens a batch"
    sent_bits = 2 * (WORKERS - 1) / WORKERS * 32 * figures["parameters"]
    for title, peer, theirs, target in (
        (f"{case}, int4", "torchft in float32", peers[best], times(1.5)),
        (f"{case}, int4", "no exchange", [1000 * figures["alone"] / PERIOD], None),
    ):
        how = setup if target else ""
        yield Row(
            title, "ms a step", ours, peer, theirs, target, setup=how, average=statistics.mean
        )
    yield Row(case, "float32 transfer over compute", [sent_bits / 1e6 / MBITS / figures["alone"]])


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for sequences in options.sequences:
        yield from compare(programs, options, sequences)
