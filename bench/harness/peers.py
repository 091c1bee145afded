"""Runs the peers, which are the systems that Paceline is compared with, from .peers/."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bench import ROOT
from bench.harness.hosts import Hosts
from bench.harness.processes import (
    Child,
    Command,
    MeasurementError,
    Words,
    free_port,
    run,
    run_together,
)

# Has glibc keep freed memory, and so saves a peer that allocates at every step its page faults.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
    "MALLOC_TOP_PAD_": str(64 << 20),
}


def peer_python(peer: str) -> Path:
    return ROOT / ".peers" / peer / "bin/python"


def peer_program(peer: str, module: str) -> Words:
    """Runs a module of this package, such as "loader.peer_loaders", in the peer's Python."""
    return [peer_python(peer), "-m", f"bench.{module}"]


def version_of(peer: str) -> str:
    titles = {"torchft": "torchft", "torchrec": "TorchRec"}
    package, title = (peer, titles[peer]) if peer in titles else ("torch", "PyTorch")
    program = f"import importlib.metadata as m; print(m.version('{package}'))"
    return f"{title} {run(peer_python(package), '-c', program).output.strip()}"


@contextmanager
def lighthouse(prefix: Words, host: str, replicas: int) -> Iterator[str]:
    """Runs torchft's coordinator on a host, and gives its address."""
    address = f"{host}:{free_port()}"
    words = [*prefix, peer_python("torchft").with_name("torchft_lighthouse"), "--bind", address]
    with tempfile.TemporaryFile("w+") as log:
        child = Child(Command([*words, "--min_replicas", replicas]), log)
        try:
            yield f"http://{address}"
        finally:
            child.stop()


def torchrun(python: object, hosts: Hosts | None, script: Words) -> list[Command]:
    """The commands for a worker on each test host, or for two on this machine."""
    start = [python, "-m", "torch.distributed.run", "--master-port", free_port()]
    if hosts is None:
        words = [*start, "--master-addr", "127.0.0.1", "--nproc-per-node", 2, *script]
        return [Command(words, {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})]
    start += ["--master-addr", hosts.address(1), "--nnodes", hosts.count, "--node-rank"]
    variables = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    return [
        Command([*hosts.on(node + 1), *start, node, *script], variables)
        for node in range(hosts.count)
    ]


@cache
def peer_runs(peer: str, module: str) -> bool:
    try:
        run(peer_python(peer), "-c", f"import {module}")
    except MeasurementError as error:
        print(f"{module} cannot run here, so nothing is compared with it: {error}")
        return False
    return True


@dataclass(frozen=True)
class PeerCluster:
    """Where the workers of a peer's job run. A job gives the JSON that worker 0 printed."""

    places: list[tuple[str, Words]]  # each worker's address, and what goes before its command
    environment: Mapping[str, str]

    @staticmethod
    def on_loopback(workers: int) -> "PeerCluster":
        threads = str(max(1, len(os.sched_getaffinity(0)) // workers))
        variables = {"GLOO_SOCKET_IFNAME": "lo", "DMLC_INTERFACE": "lo", "OMP_NUM_THREADS": threads}
        return PeerCluster([("127.0.0.1", [])] * workers, variables)

    @staticmethod
    def on_hosts(hosts: Hosts) -> "PeerCluster":
        places = [(hosts.address(host), hosts.on(host)) for host in range(1, hosts.count + 1)]
        variables = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", **TUNED_MALLOC}
        return PeerCluster(places, variables)

    def run_gloo(self, module: str, *arguments: object) -> Any:
        """The module gets RENDEZVOUS_FILE RANK WORKERS before the arguments."""
        with tempfile.TemporaryDirectory() as folder:
            words = [*peer_program("torch", module), Path(folder) / "rendezvous"]
            ranks = [
                Command([*prefix, *words, rank, len(self.places), *arguments], self.environment)
                for rank, (_, prefix) in enumerate(self.places)
            ]
            return run_together(ranks).json()

    def run_mxnet(self, module: str, *arguments: object) -> Any:
        """Each worker gets a server beside it, and the first the scheduler."""
        shared = {
            "DMLC_PS_ROOT_URI": self.places[0][0],
            "DMLC_PS_ROOT_PORT": str(free_port()),
            "DMLC_NUM_WORKER": str(len(self.places)),
            "DMLC_NUM_SERVER": str(len(self.places)),
            **TUNED_MALLOC,
            **self.environment,
        }
        words = [*peer_program("mxnet", module), *arguments]
        roles = {"worker": self.places, "server": self.places, "scheduler": self.places[:1]}
        members = [
            Command([*prefix, *words], {**shared, "DMLC_ROLE": role, "DMLC_NODE_HOST": address})
            for role, places in roles.items()
            for address, prefix in places
        ]
        return run_together(members).json()
