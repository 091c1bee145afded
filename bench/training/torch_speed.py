"""Real PyTorch training through Paceline, beside DDP over Gloo. NCCL is not compared.

Two test hosts each run a worker with one compute thread, and a server. The links are shaped so that
sending a model's worth of bytes takes 0.8 of a step's compute time. DDP and Paceline take turns in
one job, so that a machine whose speed drifts treats them alike. Needs root.
"""

import json
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.harness.hosts import Hosts, make_hosts
from bench.harness.jobs import env_flags, launcher, summary_of
from bench.harness.options import positive
from bench.harness.peers import TUNED_MALLOC, peer_python
from bench.results.rows import Row, times

BATCHES = {"resnet50": 16, "alexnet": 128}
JOB = "torch_job.py"
TRANSFER_SHARE = 0.8
TARGETS = {"workers": times(1), "servers": times(1.08)}  # by the place of the update


def train(programs: Path, hosts: Hosts, job: str, *arguments: object) -> Any:
    """`arguments` are those of the script `job` in this folder, after the result's file."""
    variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": programs.parent / "python", **TUNED_MALLOC}
    flags = env_flags(variables)
    result = hosts.folder / "result.json"
    script = [peer_python("torch"), Path(__file__).with_name(job), result, *arguments]
    summary_of(launcher(programs, hosts.count, hosts), *flags, *script)
    return json.loads(result.read_text(encoding="utf-8"))


def compare(programs: Path, network: str, batch: int, rounds: int) -> Iterator[Row]:
    with make_hosts(2) as hosts:
        alone = train(programs, hosts, JOB, network, batch, 2, "plain")
        compute = statistics.mean(step["seconds"] for step in alone["plain"])
        mbits = round(8e-6 * alone["bytes"] / (TRANSFER_SHARE * compute))
        for host in (1, 2):
            hosts.shape(host, mbits)
        steps = alone | train(programs, hosts, JOB, network, batch, rounds, "ddp", *TARGETS)
    print(f"{network}, batch {batch} for each worker, links of {mbits} Mbit/s")
    seconds = {}
    for mode in ("plain", "ddp", *TARGETS):
        seconds[mode] = [step["seconds"] for step in steps[mode]]
        share = sum(step["computing"] for step in steps[mode]) / sum(seconds[mode])
        print(f"  {mode:8} {statistics.mean(seconds[mode]):5.2f} s a step, {share:.0%} computing")
    for mode, target in TARGETS.items():
        case, ddp = f"{network}, update on {mode}", seconds["ddp"]
        yield Row(case, "s a step", seconds[mode], "DDP", ddp, target, average=statistics.mean)


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--network", dest="only", choices=BATCHES, help="only this one")
    parser.add_argument("--batch", type=positive, help=f"for each worker, in place of {BATCHES}")
    parser.add_argument("--rounds", type=positive, default=4, help="turns of two steps (4)")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    for network in [options.only] if options.only else BATCHES:
        yield from compare(programs, network, options.batch or BATCHES[network], options.rounds)
