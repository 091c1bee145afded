"""How soon a paced job regroups after a worker is killed.

Starts four workers with --min-workers on this machine, and kills two of them in turn, each at a
random point of a step. Times are those at which the scheduler's lines arrive. The others must have
their new terms within two seconds plus one step.
"""

import random
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench.harness.jobs import Workload
from bench.harness.options import positive
from bench.recovery.manual_job import ManualJob
from bench.results.rows import Row, below

WORKERS = 4
BATCH = 24
ALLOWANCE_SECONDS = 2


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--network", default="resnet50")
    parser.add_argument("--step", type=float, default=0.75, help="seconds that a step computes")
    parser.add_argument("--jobs", type=positive, default=2, help="in each mode")
    parser.add_argument("--seed", type=int, default=0)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    chance = random.Random(options.seed)
    flags = [*Workload(options.network, options.step, BATCH).flags(10000), "--disp-batches", 1]
    for mode, number in product(("sync", "async"), range(1, options.jobs + 1)):
        with ManualJob(programs, "-n", WORKERS, "--min-workers", 1, "--keep-checkpoints", 0) as job:
            for _ in range(WORKERS):
                job.add_worker([*flags, "--kv-store", f"dist_device_{mode}"])
            job.await_line("Speed:")
            for kill in (1, 2):
                # Sync workers share the same global batch, however many they are.
                step = options.step * (WORKERS / len(job.workers) if mode == "sync" else 1)
                time.sleep(step * (0.5 + chance.random()))
                job.workers.pop(chance.randrange(len(job.workers))).kill()
                killed = time.monotonic()
                regrouped = job.await_line("Going on with") - killed
                stepped = job.await_line("Speed:") - killed
                case, target = f"{mode} job {number}, kill {kill}", below(ALLOWANCE_SECONDS + step)
                yield Row(f"{case}, to new terms", "s", [regrouped], target=target, paced=True)
                yield Row(f"{case}, to the next step's end", "s", [stepped], paced=True)
