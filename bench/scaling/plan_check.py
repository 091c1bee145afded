"""Runs the paced jobs of the scaling table, and checks `paceline plan` against each.

It makes test hosts, which needs root.
"""

import argparse
import json
import tempfile
from pathlib import Path

from bench.harness.hosts import make_hosts
from bench.harness.processes import BUILD, Command, run_benchmark, run_together
from bench.scaling.efficiency import TABLE, Case
from bench.scaling.paced_peers import run_paceline

TOLERANCE = 0.05


def planned_step_ms(programs: Path, case: Case, *words: str | int | Path) -> float:
    plan: list[str | int | Path] = [programs / "paceline", "plan", "--json", "-n", case.hosts]
    plan += ["--network", case.workload.network, *words]
    return float(run_together([Command(plan)]).json()["step_ms"])


def check(programs: Path, case: Case, steps: int) -> bool:
    load = case.workload
    with make_hosts(case.hosts, case.mbits) as hosts:
        summary = run_paceline(programs, hosts, load, steps)
    measured = 1000 * load.batch * case.hosts / summary["samples_per_sec"]
    stated = ["--batch-size", str(load.batch), "--device-rate", str(load.batch / load.step_seconds)]
    stated += ["--link-rate", f"{case.mbits}Mbit", "--wire-dtype", load.wire_type]
    planned = {"from stated rates": planned_step_ms(programs, case, *stated)}
    with tempfile.TemporaryDirectory() as run:
        (Path(run) / "summary.json").write_text(json.dumps(summary), encoding="utf-8")
        planned["from the run"] = planned_step_ms(programs, case, run)
    print(f"{case}, paced: {measured:.0f} ms a step")
    for source, step_ms in planned.items():
        print(f"  {source}: {step_ms:.0f} ms, speed {measured / step_ms - 1:+.1%}", flush=True)
    return all(abs(measured / step_ms - 1) <= TOLERANCE for step_ms in planned.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases named so")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    cases = [case for case in TABLE if arguments.only in str(case)]
    if not cases:
        parser.error(f"no case has '{arguments.only}' in its name")
    passed = [check(arguments.build / "bin", case, arguments.steps) for case in cases]
    print(f"{sum(passed)} of {len(passed)} are within {TOLERANCE:.0%}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    run_benchmark(main)
