"""Checks what async training and workers that come and go cost in speed and accuracy.

`speed` runs paced devices and should have the machine to itself. `accuracy` trains on
Fashion-MNIST. Every member is a process on loopback. Exits with 1 if a target is missed.
"""

import argparse
import json
import re
import signal
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from bench.harness.processes import BUILD, FASHION_MNIST, MeasurementError, run_benchmark
from bench.recovery.manual_job import Flags, HandJob, start_job

WORKERS = 4
SLOWDOWN = 3
TRAINING_IMAGES = 60_000
BATCH = 64


def add_worker(job: HandJob, flags: Flags) -> None:
    """One that logs its steps."""
    log = job.folder / f"{len(job.workers)}.samples"
    log.touch()
    job.add_worker([*flags, "--log-samples", log])


def steps_of(job: HandJob, worker: int) -> int:
    return (job.folder / f"{worker}.samples").read_bytes().count(b"\n")


def await_steps(job: HandJob, worker: int, steps: float) -> None:
    while job.runs() and steps_of(job, worker) < steps:
        time.sleep(0.05)


def judge(text: str, met: bool) -> bool:
    print(f"{text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def check_speed(programs: Path, network: str) -> bool:
    """Whole epochs by the scheduler's log, so the wait for the slow worker at their ends counts."""
    fast, epoch_steps = 320.0, 200
    rates = [fast] * (WORKERS - 1) + [fast / SLOWDOWN]
    flags: Flags = [
        *("--network", network, "--benchmark", 1, "--kv-store", "dist_async"),
        *("--batch-size", BATCH, "--num-examples", epoch_steps * BATCH, "--num-epochs", 2),
    ]
    with start_job(programs, "-n", WORKERS) as job:
        for rate in rates:
            add_worker(job, [*flags, "--paced-rate", rate])
        samples = job.summary()["samples"]
        speed = samples / sum(map(float, re.findall(r"Time cost=([\d.]+)", job.output())))
        steps = [steps_of(job, worker) for worker in range(WORKERS)]
    share = speed / sum(rates)
    return judge(
        f"paced {network}, steps by worker {steps}: {speed:.0f} samples/s, {share:.1%} of the "
        f"sum of the rates, target 95%",
        share >= 0.95,
    )


# Acts on a job of so many steps for each worker, and says what happened.
Disturbance = Callable[[HandJob, Flags, int], str]


def leave_alone(job: HandJob, flags: Flags, steps: int) -> str:
    return ""


def slow_one(job: HandJob, flags: Flags, steps: int) -> str:
    """Freezes the last worker whenever it is ahead of a third of the first one's steps."""
    slow = job.workers[-1]
    stopped = False
    while job.runs():
        ahead = steps_of(job, WORKERS - 1) * SLOWDOWN > steps_of(job, 0)
        # It is never held for long, since the others wait for it at the end of an epoch.
        stopped = ahead and not stopped
        slow.send_signal(signal.SIGSTOP if stopped else signal.SIGCONT)
        time.sleep(0.06 if stopped else 0.01)
    slow.send_signal(signal.SIGCONT)
    others = statistics.mean(steps_of(job, worker) for worker in range(WORKERS - 1))
    return f"slow worker at {steps_of(job, WORKERS - 1) / others:.2f} of the others"


def lose_and_replace_one(job: HandJob, flags: Flags, steps: int) -> str:
    await_steps(job, 0, steps / 4)
    job.workers[-1].kill()
    await_steps(job, 0, steps * 0.6)
    add_worker(job, flags)
    job.summary()
    lost, new = steps_of(job, WORKERS - 1), steps_of(job, WORKERS)
    if new == 0:
        raise MeasurementError("the run ended before the new worker had joined; give more --epochs")
    return f"lost after {lost} steps, replaced for {new}"


def check_accuracy(
    programs: Path, network: str, epochs: int, seeds: int, kept: Path | None
) -> bool:
    known = json.loads(kept.read_text(encoding="utf-8")) if kept and kept.exists() else {}

    def train(store: str, disturb: Disturbance, seed: int) -> tuple[float, str]:
        flags: Flags = [
            *("--network", network, "--num-epochs", epochs, "--seed", seed),
            *("--kv-store", store, "--batch-size", BATCH, "--compute-threads", 1),
            *("--data-train", FASHION_MNIST / "train-images-idx3-ubyte.gz"),
            *("--data-val", FASHION_MNIST / "t10k-images-idx3-ubyte.gz"),
        ]
        with start_job(programs, "-n", WORKERS, "--min-workers", WORKERS - 1) as job:
            for _ in range(WORKERS):
                add_worker(job, flags)
            note = disturb(job, flags, epochs * TRAINING_IMAGES // (BATCH * WORKERS))
            return 100 * job.summary()["val_accuracy"], note

    def measure(store: str, disturb: Disturbance) -> float:
        accuracies = []
        for seed in range(seeds):
            name = f"{network}, {epochs} epochs, {store}, {disturb.__name__}, seed {seed}"
            if name not in known:
                known[name] = train(store, disturb, seed)
                if kept:
                    kept.write_text(json.dumps(known, indent=2), encoding="utf-8")
            accuracy, note = known[name]
            accuracies.append(accuracy)
            print(f"  {name}: {accuracy:.2f}% {note}", flush=True)
        return float(statistics.mean(accuracies))

    def compare(what: str, got: float, reference: float, points: float) -> bool:
        text = f"{network}, {what}: {got:.2f}% against {reference:.2f}%, at most {points} lower"
        return judge(text, got >= reference - points)

    calm = {store: measure(store, leave_alone) for store in ("dist_sync", "dist_async")}
    slowed = measure("dist_async", slow_one)
    results = [compare("async with a slow worker against sync", slowed, calm["dist_sync"], 1.5)]
    for store, undisturbed in calm.items():
        changed = measure(store, lose_and_replace_one)
        results.append(compare(f"{store} with 4, 3 and 4 workers", changed, undisturbed, 0.5))
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("--programs", type=Path, default=BUILD / "bin")
    parser.add_argument("--network", default="convnet")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a file of finished runs, which are not repeated")
    given = parser.parse_args()
    if given.what == "speed":
        met = check_speed(given.programs, given.network)
    else:
        met = check_accuracy(given.programs, given.network, given.epochs, given.seeds, given.keep)
    return 0 if met else 1


if __name__ == "__main__":
    run_benchmark(main)
