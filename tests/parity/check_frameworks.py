"""Checks that scripts with no edit end with torchrun's weights, to the bit, on two test hosts.

Each runs under torchrun, `paceline launch` and `paceline run`. The summaries must count its steps.
"""

import argparse
import json
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import launcher, read_summary
from bench.harness.peers import peer_python, torchrun
from bench.harness.processes import Command, MeasurementError, Words, free_port, run_together

ROOT = Path(__file__).resolve().parents[2]
# With whether Paceline only observes it.
SCRIPTS = {
    "trainer.py": False,
    "accelerated.py": False,
    "lit.py": False,
    "ddp_features.py": False,
    "sharded.py 1": True,
    "sharded.py 2": True,
}


def commands(way: str, build: Path, hosts: Hosts, out: Path, script: Words) -> list[Command]:
    python, package = peer_python("frameworks"), build / "python"
    if way == "torchrun":
        return torchrun(python, hosts, script)
    if way == "paceline launch":
        flags = ["--out", out, "--env", f"PYTHONPATH:{package}", "--env", "OMP_NUM_THREADS:1"]
        return [Command([*launcher(build / "bin", 2, hosts), *flags, python, *script])]
    variables = {
        "PYTHON_EXEC": str(python),
        "PYTHONPATH": str(package),
        "OMP_NUM_THREADS": "1",
        "PACELINE_SECRET": secrets.token_hex(16),
    }
    start = [build / "bin/paceline", "run", "--out", out, "--nnodes", 2]
    start += ["--master-addr", hosts.address(1), "--master-port", free_port(), "--node-rank"]
    return [Command([*hosts.on(node + 1), *start, node, *script], variables) for node in (0, 1)]


def check(name: str, observed: bool, build: Path, hosts: Hosts) -> bool:
    file, *arguments = name.split()
    passed, expected = True, None
    for way in ("torchrun", "paceline launch", "paceline run"):
        with tempfile.TemporaryDirectory() as folder:
            script = [ROOT / "tests/python/plain_scripts" / file, folder, *arguments]
            output = run_together(commands(way, build, hosts, Path(folder, "run"), script)).output
            lines = filter(None, (line.partition("RESULT ")[2] for line in output.splitlines()))
            told: list[Any] = [each for each in map(json.loads, lines) if each["rank"] == 0]
            weights = [each["weights"] for each in told]
            if expected is None:
                expected = weights
                continue
            summary, steps = read_summary(Path(folder, "run")), sum(each["steps"] for each in told)
        equal = bool(weights) and weights == expected
        right = equal and summary["steps"] == steps and bool(summary["observed"]) == observed
        print(
            f"{name}, {way}: {'equal' if equal else 'OTHER'} weights, "
            f"{summary['steps']} of {steps} steps, "
            f"{'observed' if summary['observed'] else 'exchanged'}{'' if right else ': wrong'}"
        )
        passed &= right
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the scripts with it in the name"
    )
    options = parser.parse_args()
    chosen = {name: observed for name, observed in SCRIPTS.items() if options.only in name}
    if not chosen:
        parser.error(f"--only matches none of {', '.join(SCRIPTS)}")
    with make_hosts(2) as hosts:
        outcomes = [check(*each, options.build.resolve(), hosts) for each in chosen.items()]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MeasurementError as error:
        sys.exit(f"error: {error}")
