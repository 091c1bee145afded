"""Speed and memory of training ResNet-50 on one core, beside PyTorch."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.harness.jobs import UNTIMED_STEPS, run_job
from bench.harness.options import add_repeats
from bench.harness.peers import TUNED_MALLOC, peer_program
from bench.harness.processes import MeasurementError, on_cores, run
from bench.harness.timing import by_turns
from bench.results.rows import Row, Target, times

BATCH = 16
STEPS = 9
MIB = 1 << 20

SPEED = times(1.15)
SMALLER = Target("> 1x", lambda row: row.ratio > 1)
# The lowest resident set after the warm-up, over the highest.
FLATNESS = times(0.99)

add_options = add_repeats


@dataclass(frozen=True)
class Training:
    samples_per_sec: float
    peak_mib: float
    setup: str = ""
    resident_mib: tuple[float, ...] = ()  # after each step that follows the warm-up

    def __str__(self) -> str:
        return f"{self.samples_per_sec:6.2f} images/s {self.peak_mib:6.0f} MiB  {self.setup}"


def train_paceline(programs: Path) -> Training:
    flags = (
        f"--network resnet50 --benchmark 1 --batch-size {BATCH} --max-steps {STEPS} "
        "--lr 0.01 --mom 0.9 --wd 0.0001 --compute-threads 1 --kv-store local --disp-batches 1"
    )
    with run_job([*on_cores(1), programs / "paceline-worker"], *flags.split()) as job:
        timed = [event for event in job.events("train") if event["step"] > UNTIMED_STEPS]
    if len(timed) < STEPS - UNTIMED_STEPS - 1:
        raise MeasurementError(f"only {len(timed)} steps reported their resident set")
    resident = tuple(event["resident_bytes"] / MIB for event in timed)
    return Training(job.summary["samples_per_sec"], job.outcome.peak_bytes / MIB, "", resident)


def train_torch(environment: dict[str, str]) -> Training:
    words = [*on_cores(1), *peer_program("torch", "training.peer_torch"), BATCH, STEPS]
    outcome = run(*words, OMP_NUM_THREADS="1", **environment)
    result = outcome.json()
    return Training(result["samples_per_sec"], outcome.peak_bytes / MIB, result["setup"])


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    # Tuning malloc makes PyTorch faster but larger, so it is run both ways.
    peers = {
        "PyTorch": partial(train_torch, {}),
        "PyTorch with tuned malloc": partial(train_torch, TUNED_MALLOC),
    }
    runs = by_turns({"Paceline": partial(train_paceline, programs), **peers}, options.repeats)
    rates = {name: [each.samples_per_sec for each in runs[name]] for name in runs}
    peaks = {name: [each.peak_mib for each in runs[name]] for name in runs}
    for peer in peers:
        ours, setup = rates["Paceline"], runs[peer][0].setup
        yield Row(
            "ResNet-50", "images/s", ours, peer, rates[peer], SPEED, is_rate=True, setup=setup
        )
    yield Row("Peak memory", "MiB", peaks["Paceline"], "PyTorch", peaks["PyTorch"], SMALLER)
    resident = max((each.resident_mib for each in runs["Paceline"]), key=lambda r: max(r) / min(r))
    yield Row("Largest step", "MiB", [max(resident)], "smallest", [min(resident)], FLATNESS)
