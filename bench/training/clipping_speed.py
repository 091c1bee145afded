"""A real transformer with clipping and AdamW on the servers, beside DDP with `clip_grad_norm_`.

It is a GPT of 15 million weights, of which the tied embedding has 31%, as in GPT-2. Hosts and links
are those of torch_speed.py. The target is against DDP as it comes, since Paceline has no
tuning flags either. DDP also runs with buckets that suit this model better. Needs root.
"""

import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from bench.harness.hosts import make_hosts
from bench.harness.options import positive
from bench.results.rows import Row, at_least, at_most, times
from bench.training.torch_speed import TRANSFER_SHARE, train

PEERS = {"ddp:25": ("DDP", times(1.1)), "ddp:4": ("DDP with 4 MiB buckets", None)}
JOB = "clipping_job.py"
CASE = "GPT, clipping and AdamW on servers"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--width", type=positive, default=384, help="a multiple of 64 (384)")
    parser.add_argument("--rounds", type=positive, default=4, help="turns of three steps (4)")


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    with make_hosts(2) as hosts:
        alone = train(programs, hosts, JOB, options.width, 1, "plain")
        compute = statistics.median(alone["plain"]["seconds"])
        mbits = round(8e-6 * alone["bytes"] / (TRANSFER_SHARE * compute))
        for host in (1, 2):
            hosts.shape(host, mbits)
        found = alone | train(
            programs, hosts, JOB, options.width, options.rounds, *PEERS, "exact", "servers"
        )
    print(f"{alone['bytes'] / 4e6:.1f} million weights, links of {mbits} Mbit/s")
    seconds = {
        mode: statistics.median(found[mode]["seconds"]) for mode in ("plain", *PEERS, "servers")
    }
    for mode, median in seconds.items():
        print(f"  {mode:8} {median:6.3f} s a step")
    ours = found["servers"]
    for mode, (peer, target) in PEERS.items():
        yield Row(CASE, "s a step", ours["seconds"], peer, found[mode]["seconds"], target)
    for mode, whose in (("ddp:25", "DDP's"), ("exact", "DDP's with a float64 norm")):
        pairs = zip(ours["losses"], found[mode]["losses"], strict=True)
        apart = 1e6 * max(abs(own - other) for own, other in pairs)
        yield Row(f"losses' distance from {whose}", "millionths", [apart], target=at_most(10))
    clipped = statistics.mean(norm > found["max_norm"] for norm in ours["norms"])
    yield Row("steps that were clipped", "%", [100 * clipped], target=at_least(50))
