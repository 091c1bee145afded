"""Whether `paceline plan` predicts the paced scaling jobs. Needs root."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from bench.harness.hosts import make_hosts
from bench.harness.jobs import launcher, run_job
from bench.harness.options import add_only, positive
from bench.harness.processes import run
from bench.results.rows import Row, within
from bench.scaling.efficiency import TABLE, Case


def _check(programs: Path, case: Case, steps: int) -> Iterator[Row]:
    load = case.workload
    plan = [programs / "paceline", "plan", "--json", "-n", case.hosts, "--network", load.network]
    stated = ["--batch-size", load.batch, "--device-rate", load.batch / load.step_seconds]
    stated += ["--link-rate", f"{case.mbits}Mbit", "--wire-dtype", load.wire_type]
    with make_hosts(case.hosts, case.mbits) as hosts:
        start = launcher(programs, case.hosts, hosts)
        with run_job(start, "paceline-worker", *load.flags(steps)) as job:
            plans = {
                "from stated rates": run(*plan, *stated),
                "from the run": run(*plan, job.directory),
            }
    measured = case.step_ms(job.summary)
    print(f"{case}: {measured:.0f} ms a step")
    for source, outcome in plans.items():
        planned, name = outcome.json()["step_ms"], f"{case}, planned {source}"
        yield Row(name, "ms", [planned], "measured", [measured], within(0.05), paced=True)


def add_options(parser: ArgumentParser) -> None:
    add_only(parser)
    parser.add_argument("--steps", type=positive, default=8)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for case in TABLE:
        if options.only in str(case):
            yield from _check(programs, case, options.steps)
