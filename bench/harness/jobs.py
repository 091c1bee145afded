"""Runs a Paceline job to its end, and reads what it left in its run directory."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness.hosts import Hosts
from bench.harness.processes import Outcome, Words, run

UNTIMED_STEPS = 3  # which a summary's speed leaves out
FASHION_MNIST = Path(os.environ.get("PACELINE_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
FASHION_MNIST_FLAGS = (
    *("--data-train", FASHION_MNIST / "train-images-idx3-ubyte.gz"),
    *("--data-val", FASHION_MNIST / "t10k-images-idx3-ubyte.gz"),
)


@dataclass(frozen=True)
class Workload:
    """A network on paced devices, with synthetic data."""

    network: str
    step_seconds: float  # of compute
    batch: int = 32
    wire_type: str = "float32"

    def flags(self, timed_steps: int) -> Words:
        return [
            *("--network", self.network, "--benchmark", 1, "--batch-size", self.batch),
            *("--paced-rate", f"{self.batch / self.step_seconds:.6f}"),
            *("--wire-dtype", self.wire_type, "--max-steps", UNTIMED_STEPS + timed_steps),
        ]


def read_summary(directory: Path) -> Any:
    return json.loads((directory / "summary.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class FinishedJob:
    directory: Path
    summary: Any
    outcome: Outcome

    def events(self, kind: str) -> list[Any]:
        """The lines of metrics.jsonl that are of one kind, such as "train" or "epoch"."""
        lines = (self.directory / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]


def launcher(programs: Path, workers: int, hosts: Hosts | None = None) -> Words:
    """`paceline launch`, for this machine or for test hosts."""
    words = [programs / "paceline", "launch", "-n", workers]
    return [*hosts.on(1), *words, *hosts.launch_flags()] if hosts else words


def env_flags(variables: Mapping[str, object]) -> Words:
    """The launcher's options that give its members these variables."""
    return [word for name, value in variables.items() for word in ("--env", f"{name}:{value}")]


@contextmanager
def run_job(start: Words, *rest: object, **environment: str) -> Iterator[FinishedJob]:
    """Runs `START --out DIRECTORY REST`, where START is the launcher or a lone worker.

    The directory lasts as long as the context.
    """
    with tempfile.TemporaryDirectory() as out:
        outcome = run(*start, "--out", out, *rest, **environment)
        yield FinishedJob(Path(out), read_summary(Path(out)), outcome)


def summary_of(start: Words, *rest: object) -> Any:
    with run_job(start, *rest) as job:
        return job.summary


def run_paced(programs: Path, hosts: Hosts, workload: Workload, steps: int) -> Any:
    """The summary of a job with a worker and a server on each host."""
    start = launcher(programs, hosts.count, hosts)
    return summary_of(start, "paceline-worker", *workload.flags(steps))
