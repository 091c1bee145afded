#!/usr/bin/env python3
"""How soon a job with --min-workers moves again after one of its workers is killed.

Starts four paced workers on this machine, and kills two of them in turn, each at a random point of
a step. Times are those at which the scheduler's lines arrive. Fails unless the others have their
new terms within two seconds plus one step.
"""

import argparse
import random
import time
from dataclasses import dataclass
from pathlib import Path

from bench.harness.processes import BUILD, run_benchmark
from bench.recovery.manual_job import start_job

WORKERS = 4
BATCH = 24
ALLOWANCE_SECONDS = 2


@dataclass(frozen=True)
class Recovery:
    step_seconds: float  # as paced, just before the kill
    regrouped: float  # seconds from the kill
    stepped: float  # until the log shows a step after that


def measure(options: argparse.Namespace, mode: str, chance: random.Random) -> list[Recovery]:
    recoveries = []
    flags = (
        f"--network {options.network} --benchmark 1 --batch-size {BATCH} --disp-batches 1 "
        f"--paced-rate {BATCH / options.step} --kv-store dist_device_{mode} --max-steps 10000"
    )
    programs = options.build / "bin"
    with start_job(programs, "-n", WORKERS, "--min-workers", 1, "--keep-checkpoints", 0) as job:
        for _ in range(WORKERS):
            job.add_worker(flags.split())
        job.await_line("Speed:")
        for _ in range(2):
            # Sync workers share the same global batch, however many they are.
            step = options.step * (WORKERS / len(job.workers) if mode == "sync" else 1)
            time.sleep(step * (0.5 + chance.random()))
            job.workers.pop(chance.randrange(len(job.workers))).kill()
            killed = time.monotonic()
            regrouped = job.await_line("Going on with") - killed
            recoveries.append(Recovery(step, regrouped, job.await_line("Speed:") - killed))
    return recoveries


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--network", default="resnet50")
    parser.add_argument("--step", type=float, default=0.75, help="seconds that a step computes")
    parser.add_argument("--jobs", type=int, default=2, help="in each mode")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    print("| Mode | Paced step | Kill to new terms | Kill to the next step's end |")
    print("|---|---|---|---|")
    late = 0
    for mode in ("sync", "async"):
        for _ in range(options.jobs):
            for one in measure(options, mode, chance):
                times = (one.step_seconds, one.regrouped, one.stepped)
                print(f"| {mode} |", *(f"{seconds:.2f} s |" for seconds in times), flush=True)
                late += one.regrouped > ALLOWANCE_SECONDS + one.step_seconds
    if late:
        print(f"{late} took longer than {ALLOWANCE_SECONDS} s plus one step")
    return 1 if late else 0


if __name__ == "__main__":
    run_benchmark(main)
