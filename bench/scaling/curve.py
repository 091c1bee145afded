"""Efficiency against the number of hosts, beside DDP and MXNet, as a plot. Needs root."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from bench.harness.jobs import Workload
from bench.harness.options import add_repeats_and_only
from bench.results.rows import Row
from bench.scaling.efficiency import Case, measure_case

LOAD = Workload("resnet18", 1.7)
MBITS = 500
CASES = [Case(LOAD, hosts, MBITS) for hosts in (2, 4, 8)]
TITLE = f"ResNet-18 on paced devices: {LOAD.step_seconds} s a step, {MBITS} Mbit/s links"

add_options = add_repeats_and_only


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for case in CASES:
        if options.only in str(case):
            yield from measure_case(programs, case, options.repeats)
