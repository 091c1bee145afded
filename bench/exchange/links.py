"""What the exchange makes of a link and of a host's cores, on test hosts. Needs root."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.exchange.fast_links import (
    busiest_thread,
    fast_links,
    other_models,
    time_exchange,
    under_cubic,
)
from bench.harness.cpu_time import busy_seconds
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import Workload, launcher, run_paced, summary_of
from bench.harness.options import add_repeats
from bench.harness.processes import Command, run_together
from bench.results.rows import Row, times


def _iperf_mbits(hosts: Hosts) -> float:
    """One stream, with the other direction idle."""
    client = f"sleep 0.5; exec iperf3 --json --omit 1 --time 3 --client {hosts.address(2)}"
    server = [*hosts.on(2), "iperf3", "--server", "--one-off", "--bind", hosts.address(2)]
    outcome = run_together([Command([*hosts.on(1), "sh", "-c", client]), Command(server)])
    return float(json.loads(outcome.output)["end"]["sum_received"]["bits_per_second"]) / 1e6


def filled_links(programs: Path, repeats: int) -> Iterator[Row]:
    for count, mbits, round_trip_ms, network in (
        (2, 100, 0, "resnet18"),
        (2, 1000, 0, "resnet50"),
        (2, 1000, 4, "resnet50"),
        (4, 1000, 0, "resnet50"),
    ):
        ours, theirs = [], []
        with make_hosts(count, mbits, round_trip_ms, only_first_far=True) as hosts:
            for _ in range(repeats):
                # Hosts that are out of step take long and short steps by turns, so no median.
                step = time_exchange(programs, hosts, network, 4)
                bits = 2 * (count - 1) / count * step["bytes"] * 8
                ours.append(bits / step["step_ms_mean"] / 1000)
                theirs.append(_iperf_mbits(hosts))
        case = f"{count} hosts, {mbits} Mbit/s" + (f" +{round_trip_ms} ms" if round_trip_ms else "")
        yield Row(case, "Mbit/s", ours, "iperf3", theirs, times(0.95), is_rate=True)


def extra_servers(programs: Path, repeats: int) -> Iterator[Row]:
    """Hosts with only a server cannot help two workers, and must cost them nothing."""
    worker = ["paceline-worker", *Workload("resnet50", 1.0).flags(20)]
    with make_hosts(4, 1000) as hosts:

        def step_ms(servers: int) -> list[float]:
            start = launcher(programs, 2, replace(hosts, count=servers))
            return [summary_of(start, "-s", servers, *worker)["step_ms"] for _ in range(repeats)]

        case = "2 workers, 2 extra server hosts"
        yield Row(case, "ms", step_ms(4), "without them", step_ms(2), times(0.99), paced=True)


def many_workers(programs: Path, repeats: int) -> Iterator[Row]:
    """The difference between a long run and a short one leaves out their start and end."""
    load, short, long = Workload("lenet", 0.1), 10, 60
    lost, explained = [], []
    with make_hosts(16) as hosts:
        for _ in range(repeats):
            start = busy_seconds()
            run_paced(programs, hosts, load, short)
            middle = busy_seconds()
            step_ms = run_paced(programs, hosts, load, long)["step_ms"]
            busy = (busy_seconds() - middle) - (middle - start)
            lost.append(step_ms - 1000 * load.step_seconds)
            explained.append(1000 * busy / (long - short) / len(os.sched_getaffinity(0)))
    case = "16 hosts, lost per 100 ms `lenet` step"
    yield Row(case, "ms", lost, "CPU time a core", explained, times(1), paced=True)


PARTS = (
    filled_links,
    fast_links,
    under_cubic,
    other_models,
    busiest_thread,
    extra_servers,
    many_workers,
)


def add_options(parser: ArgumentParser) -> None:
    add_repeats(parser)
    parser.add_argument("--only", choices=[part.__name__ for part in PARTS], help="only this part")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for part in PARTS:
        if options.only in (None, part.__name__):
            yield from part(programs, options.repeats)
