"""Measures Paceline beside its peers, turn by turn, and fails if a target is missed.

`./run bench` installs the peers, builds, and then runs this.
"""

import argparse
import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bench.exchange.links as links
import bench.exchange.one_host as exchange
import bench.loader.speed as loader
import bench.scaling.curve as scaling_curve
import bench.scaling.efficiency as scaling
import bench.training.compute as compute
from bench.harness.processes import BUILD, MeasurementError, run_benchmark
from bench.results.rows import Row, hardware, table

BENCHMARKS: dict[str, Callable[[Path, int], list[Row]]] = {
    "exchange": exchange.measure,
    "compute": compute.measure,
}
# These make test hosts, which needs root, and so run only when they are named.
ON_HOSTS: dict[str, Callable[[Path, int, str], list[Row]]] = {
    "scaling": scaling.measure,
    "links": links.measure,
    "curve": scaling_curve.measure,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument(
        "benchmark",
        nargs="?",
        choices=[*BENCHMARKS, "loader", *ON_HOSTS],
        help="default: the first three",
    )
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="of scaling or links, the cases named so"
    )
    parser.add_argument(
        "--images", type=Path, metavar="FOLDER", help="JPEG photographs, which the loader needs"
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--build", type=Path, default=BUILD, help="build folder")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.benchmark == "loader" and arguments.images is None:
        parser.error("the loader needs --images FOLDER, with JPEG photographs in it at any depth")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    benchmarks = dict(BENCHMARKS)
    if arguments.benchmark in ON_HOSTS:
        on_hosts = ON_HOSTS[arguments.benchmark]
        benchmarks[arguments.benchmark] = lambda build, runs: on_hosts(build, runs, arguments.only)
    elif arguments.images is not None:
        benchmarks["loader"] = partial(loader.measure, images=arguments.images)
    elif arguments.benchmark is None:
        print("The loader is left out, as it needs --images FOLDER.")

    rows = []
    for name in [arguments.benchmark] if arguments.benchmark else benchmarks:
        rows += benchmarks[name](arguments.build / "bin", arguments.repeats)
    if not rows:
        raise MeasurementError(f"no case has '{arguments.only}' in its name")

    print(f"\n{hardware()}; runs of each side: {arguments.repeats}\n\n{table(rows)}\n")
    verdicts = [row.verdict for row in rows]
    met, missed, not_run = map(verdicts.count, ("met", "MISSED", "NOT RUN"))
    print(f"Targets: {met} met, {missed} missed, {not_run} not run")
    return 1 if missed else 0


if __name__ == "__main__":
    run_benchmark(main)
