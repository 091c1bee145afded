"""Exchange and update of ResNet-50's keys on one host, beside Gloo and MXNet."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.exchange.resnet50_keys import key_sizes
from bench.harness.options import add_repeats
from bench.harness.peers import PeerCluster, peer_runs
from bench.harness.processes import MeasurementError, run
from bench.harness.timing import by_turns
from bench.results.rows import Row, times

STEPS = 15
WORKER_COUNTS = (2, 4)
TARGETS = {"Gloo": times(2), "MXNet": times(3)}
# Shown for information: tensors in the caller's own memory, and no shared memory.
OTHER_SETTINGS = ("--memory own", "--transport tcp")

add_options = add_repeats


def time_paceline(programs: Path, workers: int, setting: str) -> Any:
    words = f"bench exchange -n {workers} --network resnet50 --steps {STEPS} --json {setting}"
    result = run(programs / "paceline", *words.split()).json()
    if (result["keys"], result["bytes"]) != (len(key_sizes()), 4 * sum(key_sizes())):
        raise MeasurementError(f"Paceline exchanged other keys than its peers do: {result}")
    return {"step_ms": result["step_ms"]}


def measure(programs: Path, options: Namespace) -> Iterator[Row]:
    with_mxnet = peer_runs("mxnet", "mxnet")
    for workers in WORKER_COUNTS:
        cluster = PeerCluster.on_loopback(workers)
        sides: dict[str, Callable[[], Any]] = {
            "Paceline": partial(time_paceline, programs, workers, ""),
            "Gloo": partial(cluster.run_gloo, "exchange.peer_gloo", STEPS),
        }
        if with_mxnet:
            sides["MXNet"] = partial(cluster.run_mxnet, "exchange.peer_mxnet", STEPS)
        for setting in OTHER_SETTINGS:
            sides[setting] = partial(time_paceline, programs, workers, setting)
        print(case := f"{workers} workers")
        runs = by_turns(sides, options.repeats)
        ms = {name: [each["step_ms"] for each in runs[name]] for name in runs}
        for peer, target in TARGETS.items():
            setup = runs[peer][-1]["setup"] if peer in runs else ""
            yield Row(case, "ms", ms["Paceline"], peer, ms.get(peer, []), target, setup=setup)
        for setting in OTHER_SETTINGS:
            yield Row(f"{case}, `{setting}`", "ms", ms[setting])
