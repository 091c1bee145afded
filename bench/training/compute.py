"""Speed and memory of training ResNet-50 on one core, beside PyTorch."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.harness.jobs import read_events, read_summary
from bench.harness.processes import (
    BENCH,
    TUNED_MALLOC,
    Command,
    MeasurementError,
    on_cores,
    peer_python,
    run_together,
)
from bench.results.rows import Row, Target

BATCH = 16
STEPS = 9
WARM_UP_STEPS = 3
MIB = 1 << 20

SPEED = Target(1.15)
PEAK_MEMORY = Target(1, strict=True)
# The lowest resident set after the warm-up, over the highest.
FLATNESS = Target(0.99)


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
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        words = on_cores(1, programs / "paceline-worker", *flags.split(), "--out", out)
        outcome = run_together([Command(words)])
        summary = read_summary(out)
        events = read_events(out, "train")
    resident = tuple(
        event["resident_bytes"] / MIB for event in events if event["step"] > WARM_UP_STEPS
    )
    if len(resident) < STEPS - WARM_UP_STEPS - 1:
        raise MeasurementError(f"only {len(resident)} steps reported their resident set")
    return Training(summary["samples_per_sec"], outcome.peak_bytes / MIB, resident_mib=resident)


def train_torch(environment: dict[str, str]) -> Training:
    words = on_cores(1, peer_python("torch"), BENCH / "training/peer_torch.py", BATCH, STEPS)
    outcome = run_together([Command(words, {"OMP_NUM_THREADS": "1", **environment})])
    result = outcome.json()
    return Training(result["samples_per_sec"], outcome.peak_bytes / MIB, result["setup"])


def measure(programs: Path, repeats: int) -> list[Row]:
    # Tuning malloc makes PyTorch faster but larger, so it is run both ways.
    sides = {
        "Paceline": partial(train_paceline, programs),
        "PyTorch": partial(train_torch, {}),
        "PyTorch, tuned malloc": partial(train_torch, TUNED_MALLOC),
    }
    runs: dict[str, list[Training]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            runs[name].append(side())
            print(f"ResNet-50  {name:25} {runs[name][-1]}".rstrip())

    rates = {name: [run.samples_per_sec for run in runs[name]] for name in sides}
    peaks = {name: [run.peak_mib for run in runs[name]] for name in sides}
    resident = max((run.resident_mib for run in runs["Paceline"]), key=lambda r: max(r) / min(r))
    what = f"ResNet-50, batch {BATCH}, one core"
    return [
        *(
            Row(what, "images/s", rates["Paceline"], peer, rates[peer], SPEED, is_rate=True)
            for peer in ("PyTorch", "PyTorch, tuned malloc")
        ),
        Row("Its peak memory", "MiB", peaks["Paceline"], "PyTorch", peaks["PyTorch"], PEAK_MEMORY),
        Row("Its largest step", "MiB", [max(resident)], "smallest step", [min(resident)], FLATNESS),
    ]
