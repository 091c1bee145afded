"""Accuracy and bytes on Fashion-MNIST with 16-bit and 2-bit wires.

Each coding is set beside float32, as a mean over the seeds. Flags that are not listed here go to
paceline-worker.
"""

import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from bench.harness.jobs import FASHION_MNIST_FLAGS, launcher, summary_of
from bench.results.rows import Row, points_lost

WORKERS = 2
CODINGS = {
    "float32": ("", None),
    "float16": ("--wire-dtype float16", points_lost(0.3)),
    "bfloat16": ("--wire-dtype bfloat16", points_lost(0.3)),
    "2bit": ("--gc-type 2bit", points_lost(1.0)),
}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--network", default="mlp")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", choices=list(CODINGS)[1:], help="beside float32")
    parser.set_defaults(worker_flags=[])


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    # Over TCP, every value is counted as it would be on a link.
    worker = ["paceline-worker", "--transport", "tcp", "--compute-threads", 1, *FASHION_MNIST_FLAGS]
    accuracies = {}
    for name, (coding, target) in CODINGS.items():
        if target and options.only not in (None, name):
            continue
        words = [*worker, "--network", options.network, *coding.split(), *options.worker_flags]
        runs = [summary_of(launcher(programs, WORKERS), *words, "--seed", n) for n in options.seeds]
        accuracies[name] = ours = [100 * summary["val_accuracy"] for summary in runs]
        print(f"{name}:", *(f"{accuracy:.2f}%" for accuracy in ours))
        peer, theirs = ("float32", accuracies["float32"]) if target else ("", [])
        yield Row(
            name, "% right", ours, peer, theirs, target, is_rate=True, average=statistics.mean
        )
        for way, field in (("pushed", "bytes_received"), ("pulled", "bytes_sent")):
            total = sum(shard[field] for shard in runs[0]["shards"])
            yield Row(f"{name}, {way}", "kB a step", [total / runs[0]["steps"] / WORKERS / 1000])
