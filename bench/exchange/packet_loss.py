"""What 1% packet loss takes from the rate of ResNet-50's exchange, beside Gloo. Needs root.

Each side runs on the same test hosts without loss and with it, and the figure is the share of its
rate that it keeps. Hosts drop single packets, or the bursts of up to 64 KiB that a kernel hands to
its card. Single packets cost the cores much more work, so their links are slower. Gloo has the
machine's usual congestion control, which the run prints.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.exchange.fast_links import time_exchange, time_gloo
from bench.harness.hosts import Hosts, make_hosts
from bench.harness.options import add_repeats_and_only
from bench.harness.processes import run
from bench.harness.timing import by_turns
from bench.results.rows import Row, times

LOST_PERCENT = 1
STEPS = 3

add_options = add_repeats_and_only


@dataclass(frozen=True)
class Case:
    hosts: int
    mbits: float
    in_bursts: bool
    round_trip_ms: float = 0

    def __str__(self) -> str:
        delay = f" +{self.round_trip_ms:g} ms" if self.round_trip_ms else ""
        lost = "bursts" if self.in_bursts else "packets"
        return f"{self.hosts} hosts, {self.mbits:g} Mbit/s{delay}, {lost}"


CASES = (Case(4, 1000, True), Case(2, 1000, True, round_trip_ms=4), Case(2, 500, False))


def _paceline_ms(programs: Path, hosts: Hosts) -> float:
    return float(time_exchange(programs, hosts, "resnet50", STEPS)["step_ms"])


def _gloo_ms(hosts: Hosts) -> float:
    return float(time_gloo(hosts, STEPS)["step_ms"])


def _percent_kept(hosts: Hosts, in_bursts: bool, step_ms: Callable[[], float]) -> float:
    hosts.lose(0, in_bursts)
    clean = step_ms()
    hosts.lose(LOST_PERCENT, in_bursts)
    lossy = step_ms()
    print(f"  {clean:.0f} ms a step, and {lossy:.0f} with loss")
    return 100 * clean / lossy


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    print(run("sysctl", "net.ipv4.tcp_congestion_control").output.strip())
    for case in (case for case in CASES if options.only in str(case)):
        with make_hosts(case.hosts, case.mbits, case.round_trip_ms, only_first_far=True) as hosts:
            kept_by = partial(_percent_kept, hosts, case.in_bursts)
            sides = {
                "Paceline": partial(kept_by, partial(_paceline_ms, programs, hosts)),
                "Gloo": partial(kept_by, partial(_gloo_ms, hosts)),
            }
            kept = by_turns(sides, options.repeats)
        yield Row(
            str(case), "% kept", kept["Paceline"], "Gloo", kept["Gloo"], times(1), is_rate=True
        )
