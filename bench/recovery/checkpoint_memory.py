"""The scheduler's peak memory while it saves a large checkpoint, and while it resumes that.

A worker and two servers hold the weights and Adam's state. The peak is the kernel's count of the
scheduler's resident memory. It needs memory for twice the state, and as much room on the disk.
"""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from bench import ROOT
from bench.harness.jobs import launcher
from bench.harness.memory import SCHEDULER, peaks_until_end
from bench.harness.peers import peer_program
from bench.harness.processes import Command, MeasurementError, in_background
from bench.results.rows import Row, below

# After gradients of 1 and then 0, Adam's second step is 0.670 of its first.
EXPECTED = {"save": "weight -1.000", "resume": "weight -1.670"}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--gigabytes", type=float, default=4, help="of weights and state")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        words = [*launcher(programs, 1), "-s", 2, "--out", run, "--resume", "auto"]
        words += [*peer_program("torch", "recovery.large_state"), options.gigabytes]
        command = Command(words, {"PYTHONPATH": f"{ROOT}:{programs.parent / 'python'}"})
        for case, expected in EXPECTED.items():
            with in_background([command]) as (job,):
                peak = max(peaks_until_end(job).get(SCHEDULER, [0]))
            log = (run / "logs/worker-0.log").read_text()
            if expected not in log or peak == 0:
                raise MeasurementError(f"the job did not {case} its state:\n{log}")
            size = sum(file.stat().st_size for file in run.glob("checkpoints/step-*/*"))
            yield Row(f"{case} {size / 1e9:.1f} GB", "MB", [peak / 1e6], target=below(1000))
