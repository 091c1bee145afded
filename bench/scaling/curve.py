"""Efficiency against the number of hosts, beside DDP and MXNet, drawn into docs/scaling.svg."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from bench.harness.hosts import Words, make_hosts
from bench.harness.processes import BENCH, Command, peer_python, run_together
from bench.results.rows import Row
from bench.scaling.paced_peers import Workload, peers_that_run, run_paceline

WORKLOAD = Workload("resnet18", 1.7)
MBITS = 500
HOST_COUNTS = (2, 4, 8)
PLOT = BENCH.parent / "docs/scaling.svg"


def measure(programs: Path, repeats: int, _only: str = "") -> list[Row]:
    peers = peers_that_run()
    curves: dict[str, dict[int, float]] = defaultdict(lambda: {1: 100})
    rows = []
    for count in HOST_COUNTS:
        times: dict[str, list[float]] = defaultdict(list)
        with make_hosts(count, MBITS) as hosts:
            for _ in range(repeats):
                times["Paceline"].append(run_paceline(programs, hosts, WORKLOAD, 5)["step_ms"])
                for name, step_ms in peers.items():
                    times[name].append(step_ms(hosts, WORKLOAD, 3))
        for name, figures in times.items():
            curves[name][count] = 1e5 * WORKLOAD.step_seconds / statistics.median(figures)
        what = f"Paced {WORKLOAD.network}, {count} hosts"
        rows += [Row(what, "ms", times["Paceline"], peer, times[peer]) for peer in peers]
    title = f"ResNet-18 on paced devices: {WORKLOAD.step_seconds} s a step, {MBITS} Mbit/s links"
    print(json.dumps(curves))
    words: Words = [
        peer_python("torch"),
        BENCH / "results/plot.py",
        PLOT,
        title,
        json.dumps(curves),
    ]
    run_together([Command(words)])
    return rows
