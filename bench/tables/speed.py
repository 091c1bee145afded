"""A click model with 12 embedding tables, beside DDP with sparse gradients and TorchRec on CPUs.

This is not TorchRec's GPU mode. Four test hosts each run a worker of one thread, with batches of
2,048. A table has a million rows of width 32, whose ids follow Zipf's law with exponent 1. All
sides train the same model on the same ids with SGD in float32, and their losses are compared.
TorchRec's figure is that of its faster sharding in each case.

The jobs run one after another, since DDP's four replicas alone take 6 GB. Needs root.
"""

import json
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import ROOT
from bench.harness.hosts import make_hosts
from bench.harness.jobs import env_flags, launcher, summary_of
from bench.harness.options import positive
from bench.harness.peers import TUNED_MALLOC, peer_python, torchrun, version_of
from bench.harness.processes import Command, MeasurementError, run_together
from bench.results.rows import Row, at_most, times
from bench.tables.workload import HOSTS, WIDTH, Case, Plan

MBITS = 200
UNIT = "ms a step"
CASES = [
    Case(bag=1, mbits=MBITS, untimed=6, turns=5, steps=5),
    Case(bag=20, mbits=MBITS, untimed=1, turns=3, steps=1),
    Case(bag=1, mbits=None, untimed=6, turns=5, steps=5),
    Case(bag=20, mbits=None, untimed=1, turns=3, steps=1),
]
TARGETS = {"DDP": times(2), "TorchRec": times(1.5)}  # in the first case


@dataclass(frozen=True)
class Side:
    module: str  # in this folder
    variant: str
    launched: bool  # by Paceline, and not by torchrun
    cases: int = len(CASES)  # the first so many
    python: str = "torch"


SHARDINGS = ("table-wise", "column-wise")
OTHER_WAYS = {
    "without fetching ahead": Side("server_tables", "plain", launched=True, cases=1),
    "DDP's script under `paceline launch`": Side("peer_ddp", "ddp", launched=True, cases=1),
}
SIDES = {
    "Paceline": Side("server_tables", "ahead", launched=True),
    "DDP": Side("peer_ddp", "ddp", launched=False),
    **{name: Side("peer_torchrec", name, launched=False, python="torchrec") for name in SHARDINGS},
    **OTHER_WAYS,
}


def train(programs: Path, side: Side, rows: int, cases: list[Case]) -> Any:
    """What click_job.py has found in each case."""
    path = f"{ROOT}:{programs.parent / 'python'}" if side.launched else str(ROOT)
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, **TUNED_MALLOC}
    python = peer_python(side.python)
    with make_hosts(HOSTS) as hosts:
        result, plan = hosts.folder / "result.json", Plan(hosts.prefix, rows, cases[: side.cases])
        script = ["-m", f"bench.tables.{side.module}", result, plan.text(), side.variant]
        if side.launched:
            start = launcher(programs, HOSTS, hosts)
            if observed := summary_of(start, *env_flags(variables), python, *script)["observed"]:
                raise MeasurementError(f"Paceline only observed {side.module}: {observed}")
        else:
            nodes = torchrun(python, hosts, script)
            run_together([Command(node.words, {**node.environment, **variables}) for node in nodes])
        return json.loads(result.read_text(encoding="utf-8"))


def link_ms(case: Case, distinct: int) -> float:
    """Each way, a link carries a worker's distinct rows and as many of its host's server's.

    Those between the worker and its own host's server stay off the link.
    """
    assert case.mbits is not None
    return 2 * distinct * (HOSTS - 1) / HOSTS * WIDTH * 32 / (1000 * case.mbits)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=positive, default=1_000_000, help="of a table (1000000)")
    about = "only the case with the targets: one-hot, on slow links"
    parser.add_argument("--first", dest="only", action="store_true", help=about)


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    cases = CASES[:1] if options.only else CASES
    found = {}
    for name, side in SIDES.items():
        found[name] = train(programs, side, options.rows, cases)
        for case, seen in zip(cases, found[name], strict=False):
            ms, sent = statistics.median(seen["ms"]), seen["bytes"] / HOSTS / 1e6
            print(f"  {name:38} {case.name:24} {ms:7.1f} ms, {sent:6.2f} MB from each host")
    setups = {"TorchRec": f"{version_of('torchrec')}, on CPUs", "DDP": version_of("torch")}
    for place, case in enumerate(cases):
        ms = {name: seen[place]["ms"] for name, seen in found.items() if place < len(seen)}
        ms["TorchRec"] = min((ms[sharding] for sharding in SHARDINGS), key=statistics.median)
        ours = ms["Paceline"]
        for peer, target in TARGETS.items():
            held_to = None if place else target
            yield Row(case.name, UNIT, ours, peer, ms[peer], held_to, setup=setups[peer])
        if case.mbits:
            alone = link_ms(case, found["Paceline"][place]["distinct"])
            yield Row(case.name, UNIT, ours, "distinct rows alone, computed,", [alone])
        for name in OTHER_WAYS if place == 0 else ():
            yield Row(f"the same, {name}", UNIT, ms[name], "DDP", ms["DDP"])
    losses = {
        name: [loss for case in seen for loss in case["losses"]] for name, seen in found.items()
    }
    apart = {
        name: 1e6 * max(abs(own - ddp) for own, ddp in zip(each, losses["DDP"], strict=False))
        for name, each in losses.items()
    }
    print("Losses' distances from DDP's:", ", ".join(f"{n} {d:.2g}e-6" for n, d in apart.items()))
    farthest = [max(apart.values())]
    yield Row("all sides' losses, distance from DDP's", "millionths", farthest, target=at_most(10))
