"""Trains on Fashion-MNIST with each way of coding values, and compares accuracy and bytes.

Flags that it does not know go to paceline-worker. It fails if a mean over the seeds ends further
below float32's than its target allows.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness.jobs import read_summary
from bench.harness.processes import BUILD, FASHION_MNIST, Command, run_benchmark, run_together

WORKERS = 2


@dataclass(frozen=True)
class Coding:
    flags: tuple[str, ...]
    most_points_lost: float | None = None


CODINGS = {
    "float32": Coding(()),
    "float16": Coding(("--wire-dtype", "float16"), 0.3),
    "bfloat16": Coding(("--wire-dtype", "bfloat16"), 0.3),
    "2bit": Coding(("--gc-type", "2bit"), 1.0),
}


def train(programs: Path, data: Path, flags: list[str]) -> Any:
    """The run's summary. It uses TCP, so that every value is counted as it would be on a link."""
    with tempfile.TemporaryDirectory() as out:
        words: list[str | int | Path] = [programs / "paceline", "launch", "-n", WORKERS]
        words += ["--out", out, "paceline-worker", "--transport", "tcp", "--compute-threads", 1]
        words += ["--data-train", data / "train-images-idx3-ubyte.gz"]
        words += ["--data-val", data / "t10k-images-idx3-ubyte.gz", *flags]
        run_together([Command(words)])
        return read_summary(Path(out))


def kilobytes_a_step(summary: Any, field: str) -> float:
    total = sum(shard[field] for shard in summary["shards"])
    return float(total / summary["steps"] / WORKERS / 1000)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST)
    parser.add_argument("--network", default="mlp")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", choices=list(CODINGS)[1:], help="beside float32")
    arguments, worker_flags = parser.parse_known_args()

    print("| Coding | Accuracy by seed, % | Mean | Against float32 | Pushed, kB | Pulled, kB |")
    print("|---|---|---|---|---|---|", flush=True)
    means: dict[str, float] = {}
    missed = []
    for name, coding in CODINGS.items():
        if means and arguments.only not in (None, name):
            continue
        flags = ["--network", arguments.network, *coding.flags, *worker_flags]
        summaries = [
            train(arguments.build / "bin", arguments.data, [*flags, "--seed", str(seed)])
            for seed in arguments.seeds
        ]
        accuracies = [100 * summary["val_accuracy"] for summary in summaries]
        means[name] = statistics.mean(accuracies)
        gain = means[name] - means["float32"]
        if coding.most_points_lost is not None and -gain > coding.most_points_lost:
            missed.append(name)
        cells = [name, ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)]
        cells += [f"{means[name]:.2f}", f"{gain:+.2f}"]
        cells += [
            f"{kilobytes_a_step(summaries[0], f'bytes_{way}'):.1f}" for way in ("received", "sent")
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nMISSED: {', '.join(missed)}" if missed else "\nAll targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    run_benchmark(main)
