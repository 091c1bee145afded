"""Real PyTorch training through Paceline, beside DDP over Gloo. NCCL is not compared.

Two test hosts each run a worker with one compute thread, and a server. The links are shaped so that
sending a model's worth of bytes takes 0.8 of a step's compute time. DDP and Paceline take turns in
one job, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench.harness.hosts import Hosts, Words, make_hosts
from bench.harness.processes import (
    BENCH,
    BUILD,
    TUNED_MALLOC,
    Command,
    peer_python,
    run_benchmark,
    run_together,
)
from bench.results.rows import hardware

BATCHES = {"resnet50": 16, "alexnet": 128}
TRANSFER_SHARE = 0.8
LEAST_GAIN = {"workers": 1.0, "servers": 1.08}  # over DDP's throughput, by the update's place


def run_job(build: Path, hosts: Hosts, arguments: Words) -> Any:
    """`arguments` are those of torch_job.py, after the result's file."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(build / "python"), **TUNED_MALLOC}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        script: Words = [peer_python("torch"), BENCH / "training/torch_job.py", result, *arguments]
        words: Words = [build / "bin/paceline", "launch", "-n", hosts.count]
        words += ["--out", Path(folder) / "run", *hosts.launch_flags()]
        for name, value in variables.items():
            words += ["--env", f"{name}:{value}"]
        run_together([hosts.on(1, Command([*words, *script]))])
        return json.loads(result.read_text(encoding="utf-8"))


def mean(steps: list[dict[str, float]], field: str = "seconds") -> float:
    return statistics.mean(step[field] for step in steps)


def compare(build: Path, network: str, batch: int, rounds: int) -> bool:
    """Prints a network's rows, and returns whether both targets are met."""
    with make_hosts(2) as hosts:
        alone = run_job(build, hosts, [network, batch, 2, "plain"])
        mbits = round(8e-6 * alone["bytes"] / (TRANSFER_SHARE * mean(alone["plain"])))
        for host in (1, 2):
            hosts.shape(host, mbits)
        found = run_job(build, hosts, [network, batch, rounds, "ddp", *LEAST_GAIN])
    found["plain"] = alone["plain"]
    print(f"{network}, batch {batch} for each worker, links of {mbits} Mbit/s")
    met = True
    for mode in ("plain", "ddp", *LEAST_GAIN):
        step, times = mean(found[mode]), [each["seconds"] for each in found[mode]]
        gain, least = mean(found["ddp"]) / step, LEAST_GAIN.get(mode, 0)
        met &= gain >= least
        print(
            f"  {mode:8} {step:5.2f} s a step ({min(times):.2f}-{max(times):.2f}), computing for "
            f"{mean(found[mode], 'computing') / step:4.0%}, {2 * batch / step:6.2f} images/s, "
            f"{gain:.3f}x DDP over Gloo" + ("" if gain >= least else f": below {least:.2f}x"),
            flush=True,
        )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD, help="build folder")
    parser.add_argument("--network", choices=BATCHES, help="only this one")
    parser.add_argument("--batch", type=int, help=f"for each worker, in place of {BATCHES}")
    parser.add_argument("--rounds", type=int, default=4, help="turns of each mode, of two steps")
    options = parser.parse_args()
    if options.rounds < 1 or (options.batch is not None and options.batch < 1):
        parser.error("--batch and --rounds must be at least 1")
    print(hardware())
    met = [
        compare(options.build.resolve(), name, options.batch or BATCHES[name], options.rounds)
        for name in ([options.network] if options.network else BATCHES)
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    run_benchmark(main)
