"""Scaling efficiency of paced workers on test hosts, beside DDP over Gloo and MXNet."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness.cpu_time import stolen_seconds
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.processes import MeasurementError
from bench.results.rows import Row, Target
from bench.scaling.paced_peers import Peers, Workload, peers_that_run, run_alone, run_paceline

TIMED_SECONDS = 10
FEWEST_STEPS = 5
FEWEST_PEER_STEPS = 3


@dataclass(frozen=True)
class Case:
    workload: Workload
    hosts: int
    mbits: float
    target: float | None = None  # of efficiency
    round_trip_ms: float = 0
    with_peers: bool = True

    def __str__(self) -> str:
        load = self.workload
        name = f"{load.network} {load.step_seconds:g} s {load.wire_type}"
        delay = f" +{self.round_trip_ms:g} ms" if self.round_trip_ms else ""
        return f"{name}, {self.hosts} hosts, {self.mbits:g} Mbit/s{delay}"


TABLE = (
    Case(Workload("resnet50", 1.0), 2, 1000, 0.97),
    Case(Workload("resnet50", 3.75), 8, 500, 0.96),
    Case(Workload("alexnet-tv", 2.5), 2, 1000, 0.98),
    Case(Workload("resnet50", 0.755, 360), 2, 1000, 0.86),
    Case(Workload("resnet50", 0.755, 360, "bfloat16"), 2, 1000, 0.97, with_peers=False),
)

# Other models and links, on which the transfer also takes about 0.85 of the compute time.
OTHERS = (
    Case(Workload("resnet18", 4.6), 2, 100, 0.96, with_peers=False),
    Case(Workload("resnet50", 1.0), 2, 1000, 0.96, round_trip_ms=4, with_peers=False),
    Case(Workload("resnet18", 2.3), 4, 300, 0.96, round_trip_ms=4, with_peers=False),
)


def _bytes_on_links(hosts: Hosts) -> int:
    return sum(hosts.bytes_sent(host) for host in range(1, hosts.count + 1))


def _check_bytes(summary: Any, counted: int) -> None:
    """The links also carry headers, acknowledgements and the final model."""
    reported = sum(shard["bytes_received"] + shard["bytes_sent"] for shard in summary["shards"])
    print(f"  bytes: {reported} reported, {counted} by the links ({counted / reported:.3f}x)")
    if not 1 <= counted / reported <= 1.15:
        raise MeasurementError("the reported bytes are not what the links counted")


def _measure_case(programs: Path, repeats: int, case: Case, peers: Peers) -> list[Row]:
    load = case.workload
    steps = max(FEWEST_STEPS, round(TIMED_SECONDS / load.step_seconds))
    peer_steps = max(FEWEST_PEER_STEPS, steps // 2)
    times: dict[str, list[float]] = defaultdict(list)
    print(case)
    with make_hosts(case.hosts, case.mbits, case.round_trip_ms) as hosts:
        for _ in range(repeats):
            before, stolen, start = _bytes_on_links(hosts), stolen_seconds(), time.monotonic()
            summary = run_paceline(programs, hosts, load, steps)
            share = (stolen_seconds() - stolen) / (time.monotonic() - start)
            print(f"  taken from the cores by a hypervisor in Paceline's run: {share:.1%}")
            _check_bytes(summary, _bytes_on_links(hosts) - before)
            times["Paceline"].append(1000 * load.batch * case.hosts / summary["samples_per_sec"])
            for name, step_ms in peers.items() if case.with_peers else ():
                times[name].append(step_ms(hosts, load, peer_steps))
            times["alone"].append(run_alone(programs, load, 2)["step_ms"])
    # A lone worker that fell short of its pace would flatter everybody.
    best = min(1000 * load.step_seconds, *times["alone"])
    for name, figures in times.items():
        print(f"  {name:15}", *(f"{ms:7.1f} ms {best / ms:6.1%}" for ms in figures))
    ours = times.pop("Paceline")
    times["alone"] = [best]
    target = Target(case.target) if case.target else None
    return [
        Row(f"{case}, paced", "ms", ours, name, theirs, target if name == "alone" else Target(1))
        for name, theirs in times.items()
    ]


def measure(programs: Path, repeats: int, only: str = "") -> list[Row]:
    cases = [case for case in (*TABLE, *OTHERS) if only in str(case)]
    peers = peers_that_run() if any(case.with_peers for case in cases) else {}
    return [row for case in cases for row in _measure_case(programs, repeats, case, peers)]
