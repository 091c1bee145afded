"""The verdict on each cause of a slow paced job, and its forecasts. Needs root and `--images`.

It provokes the cause, checks the verdict, follows each piece of advice, and compares the speed with
the forecast. The files, cores, links and servers are real.
"""

import re
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from bench.harness.options import add_images
from bench.harness.processes import MeasurementError
from bench.results.rows import Row, check, within
from bench.verdict.slow_jobs import FEW_PHOTOS, Job, JobRunner

SECONDS = 2.5
FORECAST = within(0.15)
SMALL = ("--image-shape", "3,224,224", "--num-classes", "10")


@dataclass(frozen=True)
class Case:
    name: str
    job: Job
    causes: tuple[str, ...]
    about: float  # samples a second, which sets the length of the run
    named: str = ""  # must be in the verdict
    follow: tuple[str, ...] = ()  # remedies, each tried by itself; of two causes, one of each
    cores_worth: float | None = None  # the devices' rate, in what one core here decodes


def _photos(rate: float, **changes: Any) -> Job:
    return replace(Job("resnet18", rate, batch=100, data="photos", flags=SMALL), **changes)


def _synthetic(network: str, step: float, **changes: Any) -> Job:
    return replace(Job(network, 64 / step, workers=2), **changes)


CASES = (
    Case("read: 40 ms a read, no daemons", _photos(400, servers=0, storage=(40, 1000)),
         ("read",), 160, "Worker 0", ("storage", "threads")),
    Case("read: 20 MB/s, sync", _photos(200, workers=2, batch=50, storage=(0, 20)),
         ("read",), 180, "Every worker", ("storage",)),
    Case("read: 25 MB/s, async", _photos(200, workers=2, batch=50, mode="async", storage=(2, 25)),
         ("read",), 220, "Every worker", ("storage",)),
    Case("decode: 1 core, no daemons", _photos(1500, servers=0, cores=1, batch=300),
         ("decode",), 900, "Worker 0", ("pack",)),
    Case("decode: 1 core and few images", _photos(0, servers=0, cores=1, data="few"),
         ("decode",), 500, "Worker 0", ("cache", "cores"), cores_worth=1.5),
    Case("decode: 2 workers on 1 core, sync", _photos(700, workers=2, cores=1, batch=200),
         ("decode",), 900, "Every worker", ("pack",)),
    Case("decode: 2 workers on 1 core, async",
         _photos(700, workers=2, cores=1, batch=200, mode="async"),
         ("decode",), 900, "Every worker", ("pack",)),
    Case("network: 2 hosts, sync", _synthetic("resnet18", 0.15, links=(1000, 1000)),
         ("network",), 320, "10.77.0.1", ("wire-dtype", "link")),
    Case("network: 1 slow link of 3, async",
         _synthetic("lenet", 0.08, workers=3, links=(2500, 100, 2500), mode="async"),
         ("network",), 900, "The link of 10.77.0.2", ("wire-dtype", "link")),
    Case("network: 1 server for 4 hosts, sync",
         _synthetic("lenet", 0.1, workers=4, servers=1, links=(200,) * 4),
         ("network",), 1000, "The link of 10.77.0.1", ("servers",)),
    Case("server: crowded, sync", _synthetic("resnet18", 0.15, servers=2, starved=(1, "crowded")),
         ("server",), 400, "Server 1", ("server-cores",)),
    Case("server: crowded, async, over links",
         _synthetic("resnet18", 0.25, links=(10000, 10000), mode="async", starved=(0, "crowded")),
         ("server",), 200, "Server 0 (10.77.0.1)", ("server-cores",)),
    Case("server: often stopped, sync",
         _synthetic("resnet18", 0.15, workers=3, servers=2, starved=(0, "stopped")),
         ("server",), 500, "Server 0", ("server-cores",)),
    Case("straggler: 1 of 4, sync", _synthetic("lenet", 0.05, workers=4, slow=(2, 640)),
         ("straggler",), 2500, "worker 2", ("balance", "replace", "async", "drop")),
    Case("straggler: 1 of 4, async",
         _synthetic("lenet", 0.05, workers=4, slow=(1, 430), mode="async"),
         ("straggler",), 4000, "worker 1", ("replace",)),
    Case("straggler: 1 of 2, over links",
         _synthetic("resnet18", 0.25, links=(2500, 2500), slow=(0, 190)),
         ("straggler",), 380, "worker 0 (10.77.0.1)", ("replace",)),
    Case("compute: no daemons", _photos(400, servers=0), ("compute",), 400),
    Case("compute: over links, sync", _synthetic("resnet18", 0.3, links=(2500, 2500)),
         ("compute",), 420),
    Case("compute: async", _synthetic("lenet", 0.05, workers=4, mode="async"), ("compute",), 5000),
    Case("two: a straggler and a link",
         _synthetic("resnet18", 0.15, links=(1000, 1000), slow=(1, 220)),
         ("network", "straggler"), 300, "worker 1", ("wire-dtype", "balance")),
    Case("two: decoding and a link",
         _photos(800, workers=2, cores=1, batch=200, links=(1000, 1000)),
         ("decode", "network"), 800, "10.77.0.", ("pack", "wire-dtype")),
)  # fmt: skip

# Jobs at full size. They take longer, and run only when --only names them.
STORIES = (
    Case("story: AlexNet, one device", Job("alexnet-tv", 1000, 384, data="photos", cores=1),
         ("decode",), 600),
    Case("story: AlexNet, two devices",
         Job("alexnet-tv", 1000, 384, workers=2, servers=1, data="photos", cores=1),
         ("decode",), 600, "Every worker", ("pack",)),
    Case("story: ResNet-50, one node", Job("resnet50", 477, 256, links=(1000,)), ("compute",), 477),
    Case("story: ResNet-50, two nodes", Job("resnet50", 477, 256, workers=2, links=(1000, 1000)),
         ("network",), 600, "10.77.0.", ("wire-dtype",)),
    Case("story: one slow host",
         Job("resnet18", 160, workers=4, links=(2500,) * 4, slow=(2, 100)),
         ("straggler",), 400, "worker 2 (10.77.0.3)", ("replace",)),
)  # fmt: skip


def _follow(job: Job, remedy: Any) -> Job:
    amount = remedy["amount"]
    changes: dict[str, dict[str, Any]] = {
        "storage": {"storage": None},
        "threads": {"flags": (*job.flags, "--data-nthreads", f"{amount:g}")},
        "pack": {"data": "packed"},
        "cache": {"flags": (*job.flags, "--cache-gb", f"{amount:g}")},
        "cores": {"cores": round(amount)},
        "wire-dtype": {"flags": (*job.flags, "--wire-dtype", "bfloat16")},
        "link": {"links": tuple(max(mbits, amount / 1e6) for mbits in job.links)},
        "servers": {"servers": round(amount)},
        "server-cores": {"starved": None},
        "balance": {"flags": (*job.flags, "--balance", "1")},
        "replace": {"slow": None},
        "async": {"mode": "async"},
        "drop": {"workers": round(amount), "slow": None},
    }
    return replace(job, **changes[remedy["change"]])


def _remedy(finding: Any, changes: tuple[str, ...]) -> Any:
    return next((one for one in finding["remedies"] if one["change"] in changes), None)


def _check(runner: JobRunner, case: Case, keep: Path | None) -> Iterator[Row]:
    if case.cores_worth is not None:
        one_core = runner.run(_photos(4000, servers=0, cores=1), 1500)["samples_per_sec"]
        case = replace(case, job=replace(case.job, rate=case.cores_worth * one_core))
    folder = keep and keep / re.sub(r"\W+", "-", case.name)
    summary = runner.run(case.job, case.about * SECONDS, folder)
    text, findings = summary["verdict"]["text"], summary["verdict"]["findings"]
    print(f"\n{case.name}: {summary['samples_per_sec']:.0f} samples/s\n{text}")
    right = sorted(one["cause"] for one in findings) == sorted(case.causes) and case.named in text
    yield check(case.name, "right verdict", right)
    if not right or not case.follow:
        return

    if len(findings) == 1:
        trials = [[_remedy(findings[0], (change,))] for change in case.follow]
    else:
        trials = [[_remedy(finding, case.follow) for finding in findings]]
    for remedies in trials:
        if None in remedies:
            yield check(case.name, "advice given", False)
            continue
        job = reduce(_follow, remedies, case.job)
        expected = remedies[-1]["expected_samples_per_sec"]
        if "--cache-gb" in job.flags:
            measured = runner.run(job, 3 * FEW_PHOTOS)["last_epoch_samples_per_sec"]
        else:
            measured = runner.run(job, expected * SECONDS)["samples_per_sec"]
        peer = "forecast for " + " and ".join(remedy["change"] for remedy in remedies)
        yield Row(case.name, "samples/s", [measured], peer, [expected], FORECAST, True, paced=True)


def add_options(parser: ArgumentParser) -> None:
    add_images(parser)
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the cases with it in the name")
    parser.add_argument("--keep", type=Path, help="a new folder for the provoked runs' files")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    named = [c for c in (*CASES, *STORIES) if any(text in c.name for text in options.only or ())]
    with tempfile.TemporaryDirectory() as scratch:
        runner = JobRunner(programs, options.images, Path(scratch))
        for case in named if options.only else CASES:
            try:
                yield from _check(runner, case, options.keep)
            except MeasurementError as error:
                print(f"error: {error}", file=sys.stderr)
                yield check(case.name, "ran to the end", False)
