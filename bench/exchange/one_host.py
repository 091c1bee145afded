"""Exchange and update of ResNet-50's keys on one host, beside Gloo and MXNet."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.exchange.resnet50_keys import key_sizes
from bench.harness.peers import mxnet_members
from bench.harness.processes import (
    BENCH,
    Command,
    MeasurementError,
    free_port,
    peer_python,
    peer_runs,
    run_together,
)
from bench.results.rows import Row, Target

STEPS = 15
WORKER_COUNTS = (2, 4)
TARGETS = {"Gloo": Target(2), "MXNet": Target(3)}
# Shown for information: tensors in the caller's own memory, no shared memory, and CURVE.
OTHER_SETTINGS = ("--memory own", "--transport tcp", "--transport tcp --encrypt")

# Milliseconds for one step, and the set-up that gave them.
Timing = tuple[float, str]


def time_paceline(programs: Path, workers: int, setting: str) -> Timing:
    words = f"bench exchange -n {workers} --network resnet50 --steps {STEPS} --json {setting}"
    result = run_together([Command([programs / "paceline", *words.split()])]).json()
    if (result["keys"], result["bytes"]) != (len(key_sizes()), 4 * sum(key_sizes())):
        raise MeasurementError(f"Paceline exchanged other keys than its peers do: {result}")
    return result["step_ms"], ""


def _threads_each(workers: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // workers))}


def time_gloo(workers: int) -> Timing:
    environment = {"GLOO_SOCKET_IFNAME": "lo", **_threads_each(workers)}
    with tempfile.TemporaryDirectory() as folder:
        words = [peer_python("torch"), BENCH / "exchange/peer_gloo.py", Path(folder) / "rendezvous"]
        ranks = [Command([*words, rank, workers, STEPS], environment) for rank in range(workers)]
        result = run_together(ranks).json()
    return result["step_ms"], result["setup"]


def time_mxnet(workers: int) -> Timing:
    words = (peer_python("mxnet"), BENCH / "exchange/peer_mxnet.py", STEPS)
    members = [
        Command(words, {**variables, "DMLC_INTERFACE": "lo", **_threads_each(workers)})
        for _, variables in mxnet_members(["127.0.0.1"] * workers, free_port())
    ]
    result = run_together(members).json()
    return result["step_ms"], f"{result['setup']}, tuned malloc"


def measure(programs: Path, repeats: int) -> list[Row]:
    with_mxnet = peer_runs("mxnet", "mxnet")
    rows = []
    for workers in WORKER_COUNTS:
        sides: dict[str, Callable[[], Timing]] = {
            "Paceline": partial(time_paceline, programs, workers, ""),
            "Gloo": partial(time_gloo, workers),
        }
        if with_mxnet:
            sides["MXNet"] = partial(time_mxnet, workers)
        for setting in OTHER_SETTINGS:
            sides[f"Paceline {setting}"] = partial(time_paceline, programs, workers, setting)

        times: dict[str, list[float]] = defaultdict(list)
        for _ in range(repeats):
            for name, side in sides.items():
                step_ms, setup = side()
                times[name].append(step_ms)
                print(f"{workers} workers  {name:25} {step_ms:7.1f} ms  {setup}".rstrip())

        what = f"Exchange, {workers} workers"
        for peer, target in TARGETS.items():
            rows.append(Row(what, "ms", times["Paceline"], peer, times[peer], target))
        for setting in OTHER_SETTINGS:
            ours = times[f"Paceline {setting}"]
            rows.append(Row(f"{what}, {setting}", "ms", ours, "Gloo", times["Gloo"]))
    return rows
