"""Scaling efficiency of paced workers on test hosts, beside DDP and MXNet. Needs root."""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness.cpu_time import stolen_seconds
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import Workload, run_paced, summary_of
from bench.harness.options import add_repeats_and_only
from bench.harness.peers import PeerCluster, peer_program, peer_runs
from bench.harness.processes import MeasurementError, run
from bench.harness.timing import by_turns
from bench.results.rows import Row, at_least, times

TIMED_SECONDS = 10
FEWEST_STEPS = 5
FEWEST_PEER_STEPS = 3

add_options = add_repeats_and_only


@dataclass(frozen=True)
class Case:
    workload: Workload
    hosts: int
    mbits: float
    target: float | None = None  # of efficiency, in percent
    round_trip_ms: float = 0
    with_peers: bool = True

    def __str__(self) -> str:
        load = self.workload
        name = f"{load.network} {load.step_seconds:g} s {load.wire_type}"
        delay = f" +{self.round_trip_ms:g} ms" if self.round_trip_ms else ""
        return f"{name}, {self.hosts} hosts, {self.mbits:g} Mbit/s{delay}"

    def step_ms(self, summary: Any) -> float:
        return float(1000 * self.workload.batch * self.hosts / summary["samples_per_sec"])


TABLE = (
    Case(Workload("resnet50", 1.0), 2, 1000, 97),
    Case(Workload("resnet50", 3.75), 8, 500, 96),
    Case(Workload("alexnet-tv", 2.5), 2, 1000, 98),
    Case(Workload("resnet50", 0.755, 360), 2, 1000, 86),
    Case(Workload("resnet50", 0.755, 360, "bfloat16"), 2, 1000, 97, with_peers=False),
)

# Other models and links, on which the transfer also takes about 0.85 of the compute time.
OTHERS = (
    Case(Workload("resnet18", 4.6), 2, 100, 96, with_peers=False),
    Case(Workload("resnet50", 1.0), 2, 1000, 96, round_trip_ms=4, with_peers=False),
    Case(Workload("resnet18", 2.3), 4, 300, 96, round_trip_ms=4, with_peers=False),
)


def _time_paceline(programs: Path, hosts: Hosts, case: Case, steps: int) -> float:
    before, stolen, start = hosts.bytes_sent(), stolen_seconds(), time.monotonic()
    summary = run_paced(programs, hosts, case.workload, steps)
    share = (stolen_seconds() - stolen) / (time.monotonic() - start)
    print(f"  taken from the cores by a hypervisor in Paceline's run: {share:.1%}")
    # The links also carry headers, acknowledgements and the final model.
    counted = hosts.bytes_sent() - before
    reported = sum(shard["bytes_received"] + shard["bytes_sent"] for shard in summary["shards"])
    print(f"  bytes: {reported} reported, {counted} by the links ({counted / reported:.3f}x)")
    if not 1 <= counted / reported <= 1.15:
        raise MeasurementError("the reported bytes are not what the links counted")
    return case.step_ms(summary)


def _paced_peers(hosts: Hosts, load: Workload, steps: int) -> dict[str, Callable[[], float]]:
    """By name, what runs so many steps of a peer and gives its milliseconds a step."""
    cluster = PeerCluster.on_hosts(hosts)
    layers = run(*peer_program("torch", "scaling.paced_layers"), load.network.removesuffix("-tv"))
    arguments = (json.dumps(layers.json()), load.step_seconds, steps)
    peers = {"DDP": lambda: cluster.run_gloo("scaling.peer_ddp", *arguments)["step_ms"]}
    if peer_runs("mxnet", "mxnet"):
        peers["MXNet"] = lambda: cluster.run_mxnet("scaling.peer_mxnet", *arguments)["step_ms"]
    return peers


def measure_case(programs: Path, case: Case, repeats: int) -> Iterator[Row]:
    load = case.workload
    steps = max(FEWEST_STEPS, round(TIMED_SECONDS / load.step_seconds))
    peer_steps = max(FEWEST_PEER_STEPS, steps // 2)
    print(f"{case}, ms a step")
    with make_hosts(case.hosts, case.mbits, case.round_trip_ms, only_first_far=True) as hosts:
        sides = {
            "Paceline": lambda: _time_paceline(programs, hosts, case, steps),
            **(_paced_peers(hosts, load, peer_steps) if case.with_peers else {}),
            "alone": lambda: summary_of([programs / "paceline-worker"], *load.flags(2))["step_ms"],
        }
        step_ms = by_turns(sides, repeats)
    # A lone worker that fell short of its pace would flatter everybody.
    best = min(1000 * load.step_seconds, *step_ms.pop("alone"))
    shares = {name: [100 * best / ms for ms in step_ms[name]] for name in step_ms}
    ours = shares.pop("Paceline")
    if case.target:
        yield Row(str(case), "%", ours, target=at_least(case.target), paced=True)
    no_slower = times(1) if case.target else None
    for peer, theirs in shares.items():
        yield Row(str(case), "%", ours, peer, theirs, no_slower, is_rate=True, paced=True)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for case in (*TABLE, *OTHERS):
        if options.only in str(case):
            yield from measure_case(programs, case, options.repeats)
