"""What the verdict's accounting costs in time and memory.

It cannot be switched off, and the difference between two runs is larger than its cost. So its parts
are timed by themselves, and counted as if nothing of them overlapped with computing.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench.harness.jobs import launcher, summary_of
from bench.harness.processes import run
from bench.results.rows import Row, below

MESSAGE_BYTES = 64 << 10
GREY = "--image-shape 1,28,28 --num-classes 10 --compute-threads 1"
JOBS = {
    "mlp": f"{GREY} --batch-size 64 --max-steps 1000",
    "lenet": f"{GREY} --batch-size 64 --max-steps 100",
    "resnet50": "--batch-size 32 --paced-rate 320 --max-steps 10",
}
TRANSPORTS = {"auto": "shared memory", "tcp": "TCP"}


def add_options(_parser: ArgumentParser) -> None:
    """It has none of its own."""


def measure(programs: Path, _options: Namespace) -> Iterator[Row]:
    costs = run(programs / "paceline-bench-accounting").json()
    for part in ("step", "call", "message"):
        yield Row(f"a {part}", "us", [costs[part] * 1e6])
    yield Row("a server", "% of a core", [100 * costs["server"]])
    for (network, flags), transport in product(JOBS.items(), TRANSPORTS):
        words = ["--network", network, "--benchmark", 1, "--transport", transport, *flags.split()]
        summary = summary_of(launcher(programs, 1), "paceline-worker", *words)
        # At most: a call for each key, and over TCP the smallest messages. Through shared
        # memory no message has values, and only those that do are metered.
        keys = summary["placement"]["keys_total"]
        messages = 2 * (keys + 4 * summary["placement"]["elements"] / MESSAGE_BYTES)
        seconds = costs["step"] + keys * costs["call"]
        seconds += messages * costs["message"] if transport == "tcp" else 0
        share = seconds / (summary["step_ms"] / 1000) + costs["server"]
        case, paced = f"{network}, {TRANSPORTS[transport]}", "--paced-rate" in flags
        yield Row(case, "% of a step", [100 * share], target=below(1), paced=paced)
    growth = costs["later_bytes"] - costs["warm_bytes"]
    yield Row("growth in a million steps", "bytes", [growth], target=below(100_000))
