"""What accounting costs, as a share of the processor time of real steps, and whether it grows.

It cannot be switched off, and the difference between two runs is larger than its cost. So its parts
are timed by themselves, and counted as if nothing of them overlapped with computing.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from bench.harness.jobs import read_summary
from bench.harness.processes import BUILD, Command, run_benchmark, run_together
from bench.results.rows import hardware

MOST = 0.01
MESSAGE_BYTES = 64 << 10
GREY = "--image-shape 1,28,28 --num-classes 10 --compute-threads 1"
JOBS = {
    "mlp, batch 64, CPU": f"--network mlp {GREY} --batch-size 64 --max-steps 1000",
    "lenet, batch 64, CPU": f"--network lenet {GREY} --batch-size 64 --max-steps 100",
    "resnet50, paced at 100 ms a step": "--network resnet50 --batch-size 32 --paced-rate 320 "
    "--max-steps 10",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD, help="build folder")
    programs = parser.parse_args().build / "bin"
    costs = run_together([Command([programs / "paceline-bench-accounting"])]).json()
    print(hardware())
    print(*(f"a {part}: {costs[part] * 1e6:.2f} us;" for part in ("step", "call", "message")))
    print(f"a server: {costs['server']:.2%} of a core")
    shares = []
    for (name, flags), transport in product(JOBS.items(), ("auto", "tcp")):
        words = ["--benchmark", "1", "--transport", transport, *flags.split()]
        with tempfile.TemporaryDirectory() as out:
            launch = [programs / "paceline", "launch", "-n", "1", "--out", out, "paceline-worker"]
            run_together([Command([*map(str, launch), *words])])
            summary = read_summary(Path(out))
        # At most: a call for each key, and over TCP the smallest messages. Through shared
        # memory no message has values, and only those that do are metered.
        keys = summary["placement"]["keys_total"]
        messages = 2 * (keys + 4 * summary["placement"]["elements"] / MESSAGE_BYTES)
        seconds = costs["step"] + keys * costs["call"]
        seconds += messages * costs["message"] if transport == "tcp" else 0
        shares.append(seconds / (summary["step_ms"] / 1000) + costs["server"])
        print(
            f"{name}, {'TCP' if transport == 'tcp' else 'shared memory'}: "
            f"{seconds * 1e6:.1f} us of {summary['step_ms']:.2f} ms; {shares[-1]:.2%}"
        )
    growth = costs["later_bytes"] - costs["warm_bytes"]
    print(f"memory after another million steps: {growth:+} bytes")
    return 0 if max(shares) < MOST and growth < 100_000 else 1


if __name__ == "__main__":
    run_benchmark(main)
