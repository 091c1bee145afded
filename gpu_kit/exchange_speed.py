"""Stage 5: the exchange and update of a network's keys over TCP, on all the host's cores."""

import os
from collections.abc import Iterator

from gpu_kit.context import CPU, Context, attempt
from gpu_kit.programs import run_for_object
from gpu_kit.rows import OK, Row

# Each takes about 1 GB with its server.
MOST_WORKERS = 32


def measure(context: Context, name: str, workers: int) -> Iterator[Row]:
    """The program checks the weights that it ends with."""
    network, steps = ("resnet50", 20) if context.full_size else ("resnet18", 3)
    job = ["paceline", "bench", "exchange", "-n", workers, "-s", workers]
    result = run_for_object(
        [*job, "--network", network, "--steps", steps, "--transport", "tcp", "--json"]
    )
    rate = workers * result["bytes"] / result["step_ms"] / 1e6
    detail = f"{network}, {result['step_ms']:.1f} ms a step, {rate:.2f} GB/s each way in all"
    yield Row(name, OK, detail, CPU)


def rows(context: Context) -> Iterator[Row]:
    # A core for each worker and each server.
    filling = min(len(os.sched_getaffinity(0)) // 2, MOST_WORKERS)
    for workers in sorted({2, max(filling, 2)}):
        name = f"exchange over TCP, {workers} workers and {workers} servers"
        yield from attempt(name, measure(context, name, workers))
