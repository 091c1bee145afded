"""What the exchange makes of a link and of a host's cores, on test hosts."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from bench.harness.cpu_time import busy_seconds
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.processes import Command, run_together
from bench.results.rows import Row, Target
from bench.scaling.paced_peers import Workload, run_gloo_ranks, run_paceline


def _exchange(programs: Path, hosts: Hosts, network: str, steps: int) -> tuple[float, int]:
    """Milliseconds a step, and the model's bytes."""
    words = [programs / "paceline", "bench", "exchange", *hosts.launch_flags(), "--json"]
    words += ["-n", hosts.count, "--network", network, "--steps", steps]
    result = run_together([hosts.on(1, Command(words))]).json()
    return result["step_ms"], result["bytes"]


def _iperf_mbits(hosts: Hosts) -> float:
    """One stream, with the other direction idle."""
    client = f"sleep 0.5; exec iperf3 --json --omit 1 --time 3 --client {hosts.address(2)}"
    server = ["iperf3", "--server", "--one-off", "--bind", hosts.address(2)]
    outcome = run_together(
        [hosts.on(1, Command(["sh", "-c", client])), hosts.on(2, Command(server))]
    )
    return float(json.loads(outcome.output)["end"]["sum_received"]["bits_per_second"]) / 1e6


def filled_links(programs: Path, repeats: int) -> list[Row]:
    rows = []
    for count, mbits, round_trip_ms, network in (
        (2, 100, 0, "resnet18"),
        (2, 1000, 0, "resnet50"),
        (2, 1000, 4, "resnet50"),
        (4, 1000, 0, "resnet50"),
    ):
        ours, theirs = [], []
        with make_hosts(count, mbits, round_trip_ms) as hosts:
            for _ in range(repeats):
                step_ms, size = _exchange(programs, hosts, network, 3)
                ours.append(2 * (count - 1) / count * size * 8 / step_ms / 1000)
                theirs.append(_iperf_mbits(hosts))
        what = f"Payload each way, {count} hosts, {mbits} Mbit/s +{round_trip_ms} ms"
        rows.append(Row(what, "Mbit/s", ours, "iperf3", theirs, Target(0.95), is_rate=True))
    return rows


def unshaped_links(programs: Path, repeats: int) -> list[Row]:
    rows = []
    for count in (2, 4):
        ours, theirs = [], []
        with make_hosts(count) as hosts:
            for _ in range(repeats):
                ours.append(_exchange(programs, hosts, "resnet50", 10)[0])
                theirs.append(run_gloo_ranks(hosts, "exchange/peer_gloo.py", 5)["step_ms"])
        rows.append(Row(f"Exchange, {count} unshaped hosts", "ms", ours, "Gloo", theirs, Target(1)))
    return rows


def extra_servers(programs: Path, repeats: int) -> list[Row]:
    load = Workload("resnet50", 1.0)
    with make_hosts(4, 1000) as hosts:

        def step_ms(servers: int) -> list[float]:
            flags = ("-n", 2, "-s", servers)
            pair = hosts if servers == 4 else Hosts(hosts.prefix, 2, hosts.folder)
            return [
                run_paceline(programs, pair, load, 20, *flags)["step_ms"] for _ in range(repeats)
            ]

        what = "2 paced workers and 2 more hosts as servers, 1000 Mbit/s"
        return [Row(what, "ms", step_ms(4), "without them", step_ms(2), Target(0.99))]


def many_workers(programs: Path, repeats: int) -> list[Row]:
    """The difference between a long run and a short one leaves out their start and end."""
    load, short, long = Workload("lenet", 0.1), 10, 60
    lost, explained = [], []
    with make_hosts(16) as hosts:
        for _ in range(repeats):
            start = busy_seconds()
            run_paceline(programs, hosts, load, short)
            middle = busy_seconds()
            lost.append(
                run_paceline(programs, hosts, load, long)["step_ms"] - 1000 * load.step_seconds
            )
            busy = (busy_seconds() - middle) - (middle - start)
            explained.append(1000 * busy / (long - short) / len(os.sched_getaffinity(0)))
    what = "Lost in a paced 100 ms step of lenet on 16 unshaped hosts"
    return [Row(what, "ms", lost, "CPU time a core", explained, Target(1))]


PARTS: tuple[Callable[[Path, int], list[Row]], ...] = (
    filled_links,
    unshaped_links,
    extra_servers,
    many_workers,
)


def measure(programs: Path, repeats: int, only: str = "") -> list[Row]:
    return [row for part in PARTS if only in part.__name__ for row in part(programs, repeats)]
