"""The exchange and update where the cores are the limit, beside Gloo. Parts of `links`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness.hosts import Hosts, make_hosts
from bench.harness.openssl import current_openssl
from bench.harness.peers import PeerCluster
from bench.harness.processes import MeasurementError, run
from bench.harness.timing import by_turns
from bench.results.rows import Row, Target, at_most, times

STEPS = 10
PEER_STEPS = 5  # for each of its bucket sizes


def time_exchange(programs: Path, hosts: Hosts, network: str, steps: int, *options: object) -> Any:
    """With a worker and a server on each host."""
    words = [programs / "paceline", "bench", "exchange", *hosts.launch_flags(), "-n", hosts.count]
    flags = ["--network", network, "--steps", steps, "--json", *options]
    return run(*hosts.on(1), *words, *flags).json()


def time_gloo(hosts: Hosts, steps: int, *elements: int) -> Any:
    """Without `elements`, as many as ResNet-50 has."""
    return PeerCluster.on_hosts(hosts).run_gloo("exchange.peer_gloo", steps, *elements)


def _steps(runs: list[Any]) -> list[float]:
    return [each["step_ms"] for each in runs]


def _at_most_times_as_long(factor: float) -> Target:
    return Target(f"<= {factor:g}x the time", lambda row: row.value <= factor * row.peer_value)


def fast_links(programs: Path, repeats: int) -> Iterator[Row]:
    for count, mbits, lead in ((2, 10_000, 1.6), (4, None, 1.15), (8, None, 1.15)):
        print(case := f"{count} hosts, {mbits} Mbit/s" if mbits else f"{count} unshaped hosts")
        with make_hosts(count, mbits) as hosts:
            ours = partial(time_exchange, programs, hosts, "resnet50", STEPS)
            sides: dict[str, Callable[[], Any]] = {
                "Gloo": partial(time_gloo, hosts, PEER_STEPS),
                "clear": partial(ours, "--no-encrypt"),
                "system": ours,
                "current": partial(ours, *current_openssl()),
            }
            runs = by_turns(sides, repeats)
        clear, gloo = _steps(runs["clear"]), _steps(runs["Gloo"])
        setup = runs["Gloo"][-1]["setup"]
        yield Row(f"{case}, `--no-encrypt`", "ms", clear, "Gloo", gloo, times(lead), setup=setup)
        for side, factor in (("system", 1.6), ("current", 1.3)):
            name = f"{case}, encrypted by OpenSSL {runs[side][-1]['openssl']}"
            target = _at_most_times_as_long(factor)
            yield Row(name, "ms", _steps(runs[side]), "in clear", clear, target)


def under_cubic(programs: Path, repeats: int) -> Iterator[Row]:
    """Where the machine's default is BBR, its timers cost both sides much processor time."""
    for count in (4, 8):
        with make_hosts(count) as hosts:
            hosts.use_congestion_control("cubic")
            ours = partial(time_exchange, programs, hosts, "resnet50", STEPS, "--no-encrypt")
            runs = by_turns({"ours": ours, "Gloo": partial(time_gloo, hosts, PEER_STEPS)}, repeats)
        case = f"{count} unshaped hosts, `--no-encrypt`, CUBIC"
        yield Row(case, "ms", _steps(runs["ours"]), "Gloo", _steps(runs["Gloo"]))


def other_models(programs: Path, repeats: int) -> Iterator[Row]:
    """Many small keys, and few huge ones."""
    with make_hosts(4) as hosts:
        for network, options in (("resnet", ("--num-layers", 200)), ("alexnet-tv", ())):
            ours, theirs = [], []
            for _ in range(repeats):
                step = time_exchange(programs, hosts, network, PEER_STEPS, "--no-encrypt", *options)
                ours.append(step)
                theirs.append(time_gloo(hosts, 3, step["bytes"] // 4))
            model = f"{step['keys']} keys of {step['bytes'] / 1e6:.0f} MB in all"
            case = f"4 unshaped hosts, `--no-encrypt`, {model}"
            yield Row(case, "ms", _steps(ours), "Gloo", _steps(theirs), times(1.15))


def busiest_thread(programs: Path, repeats: int) -> Iterator[Row]:
    """Of all that a worker's threads do, ZeroMQ's too, by processor time."""
    for count in (2, 4):
        with make_hosts(count) as hosts:
            for name, options in (("encrypted", ()), ("`--no-encrypt`", ("--no-encrypt",))):
                flags = ["--env", "PACELINE_LANES=4", *options]
                shares = [
                    100
                    * time_exchange(programs, hosts, "resnet50", STEPS, *flags)["busiest_thread"]
                    for _ in range(repeats)
                ]
                if min(shares) == 0:
                    raise MeasurementError("this kernel does not tell the times of threads")
                case = f"{count} unshaped hosts, {name}, four lanes, a worker's busiest thread"
                yield Row(case, "% of its CPU time", shares, target=at_most(40))
