"""Paced jobs on test hosts: Paceline's, DDP's and MXNet's."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.harness.hosts import Hosts, Words
from bench.harness.peers import mxnet_members
from bench.harness.processes import (
    BENCH,
    TUNED_MALLOC,
    Command,
    peer_python,
    peer_runs,
    run_together,
)

UNTIMED_STEPS = 3
PEER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", **TUNED_MALLOC}


@dataclass(frozen=True)
class Workload:
    network: str
    step_seconds: float  # of compute
    batch: int = 32
    wire_type: str = "float32"

    def flags(self, steps: int) -> Words:
        rate = self.batch / self.step_seconds
        return [
            *("--network", self.network, "--benchmark", 1, "--batch-size", self.batch),
            *("--paced-rate", f"{rate:.6f}", "--wire-dtype", self.wire_type),
            *("--max-steps", UNTIMED_STEPS + steps),
        ]


# By name, what gives a peer's milliseconds a step from a run of so many steps.
Peers = dict[str, Callable[[Hosts, Workload, int], float]]


def _summary(command: Command, out: Path) -> Any:
    run_together([command])
    return json.loads((out / "summary.json").read_text(encoding="utf-8"))


def run_alone(programs: Path, workload: Workload, steps: int) -> Any:
    """The summary of one worker with no daemons."""
    with tempfile.TemporaryDirectory() as out:
        words = [programs / "paceline-worker", "--out", out, *workload.flags(steps)]
        return _summary(Command(words), Path(out))


def run_paceline(
    programs: Path, hosts: Hosts, workload: Workload, steps: int, *launch_flags: str | int
) -> Any:
    """The summary of a job with a worker and a server on each host, unless the flags differ."""
    with tempfile.TemporaryDirectory() as out:
        words = [programs / "paceline", "launch", "--out", out, *hosts.launch_flags()]
        words += ["-n", hosts.count, *launch_flags, "paceline-worker", *workload.flags(steps)]
        return _summary(hosts.on(1, Command(words)), Path(out))


def _layers_file(hosts: Hosts, workload: Workload) -> Path:
    path = hosts.folder / f"{workload.network}.json"
    if not path.exists():
        model = workload.network.removesuffix("-tv")
        command = Command([peer_python("torch"), BENCH / "scaling/paced_layers.py", model])
        path.write_text(run_together([command]).output.splitlines()[-1], encoding="utf-8")
    return path


def run_gloo_ranks(hosts: Hosts, script: str, *arguments: str | int | Path) -> Any:
    environment = {"GLOO_SOCKET_IFNAME": "eth0", **PEER_ENVIRONMENT}
    with tempfile.TemporaryDirectory() as folder:
        words: Words = [peer_python("torch"), BENCH / script, Path(folder) / "rendezvous"]
        ranks = [
            hosts.on(rank + 1, Command([*words, rank, hosts.count, *arguments], environment))
            for rank in range(hosts.count)
        ]
        return run_together(ranks).json()


def ddp_step_ms(hosts: Hosts, workload: Workload, steps: int) -> float:
    layers = _layers_file(hosts, workload)
    result = run_gloo_ranks(hosts, "scaling/peer_ddp.py", layers, str(workload.step_seconds), steps)
    return float(result["step_ms"])


def mxnet_step_ms(hosts: Hosts, workload: Workload, steps: int) -> float:
    words: Words = [peer_python("mxnet"), BENCH / "scaling/peer_mxnet.py"]
    words += [_layers_file(hosts, workload), str(workload.step_seconds), steps]
    addresses = [hosts.address(index + 1) for index in range(hosts.count)]
    members = [
        hosts.on(index + 1, Command(words, {**variables, **PEER_ENVIRONMENT}))
        for index, variables in mxnet_members(addresses, 9091)
    ]
    return float(run_together(members).json()["step_ms"])


def peers_that_run() -> Peers:
    peers: Peers = {"DDP over Gloo": ddp_step_ms}
    if peer_runs("mxnet", "mxnet"):
        peers["MXNet dist_sync"] = mxnet_step_ms
    return peers
