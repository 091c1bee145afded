"""Several workers on each of two hosts, which are network namespaces."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from bench.harness.hosts import Hosts, make_hosts
from bench.harness.processes import MeasurementError
from conftest import Job, Launcher

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("hosts_worker.py")


class Cluster:
    def __init__(self, launcher: Launcher, hosts: Hosts) -> None:
        self.launcher = launcher
        self.hosts = hosts

    def run(self, counts: tuple[int, int], *arguments: object, flags: str = "") -> Job:
        """Waits for the job. Each host has a server, and as many workers as `counts` says."""
        lines = [host for host, count in enumerate(counts, 1) for _ in range(count)]
        return self.launcher(
            WORKER,
            *arguments,
            check=False,
            workers=len(lines),
            flags=[*self.hosts.launch_flags(lines), *flags.split()],
            prefix=self.hosts.on(1),
        )


@pytest.fixture
def cluster(launch: Launcher) -> Iterator[Cluster]:
    try:
        with make_hosts(2) as hosts:
            yield Cluster(launch, hosts)
    except MeasurementError as error:
        pytest.skip(str(error))


def results(job: Job) -> list[Any]:
    """What the workers have printed, in order of rank."""
    assert job.status == 0, job.output
    lines = sorted(line for line in job.output.splitlines() if "] RESULT " in line)
    assert len(lines) == job.summary["workers"]
    return [json.loads(line.partition("RESULT ")[2]) for line in lines]


def test_the_bytes_on_a_link_do_not_grow_with_the_workers_behind_it(cluster: Cluster) -> None:
    def traffic(counts: tuple[int, int], *arguments: str) -> list[float]:
        return [each["traffic"] for each in results(cluster.run(counts, "sums", *arguments))]

    alone = traffic((1, 1))
    assert 0.9 < min(alone) <= max(alone) < 1.2
    assert max(traffic((4, 2))) < 1.2
    assert min(traffic((2, 1), "apart")) > 1.4


def test_a_job_that_compresses_its_sums_resumes_with_the_same_bytes(cluster: Cluster) -> None:
    job = cluster.run((2, 1), "compressed")
    whole = results(job)
    assert whole == [whole[0]] * 3
    # The gradients add up to 1.5, which would lead to -1.5. The residuals keep a little back.
    assert -1.5 < whole[0]["mean"] < -1
    resumed = results(cluster.run((2, 1), "compressed", flags=f"--resume {job.run}"))
    assert resumed == [{**whole[0], "first": 3}] * 3


def test_pytorch_on_a_slow_link_sends_one_model_for_each_host(cluster: Cluster) -> None:
    cluster.hosts.shape(2, 30)
    job = cluster.run((1, 2), "pytorch")
    workers = results(job)
    assert [each["local"] for each in workers] == [[0, 1], [0, 2], [1, 2]]
    assert len({each["checksum"] for each in workers}) == 1
    assert all(1 < each["traffic"] < 1.3 for each in workers)
    assert all(each["error"] < 1e-4 for each in workers)
    assert "2 workers on 1 host sum their gradients" in job.output

    accounts = job.summary["accounts"]
    assert accounts["elements"] == pytest.approx(workers[0]["elements"], rel=0.001)
    assert all(3 < size < 6 for size in accounts["wire_bytes_per_element"].values())
    network = next(f for f in job.summary["verdict"]["findings"] if f["cause"] == "network")
    assert 'kvstore.create(wire_dtype="bfloat16")' in network["advice"]
    assert "servers" not in {remedy["change"] for remedy in network["remedies"]}


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        ("dies", "worker 1 (10.77.0.1) was killed by SIGKILL"),
        ("leaves", "worker 1 has finished, but others still wait"),
    ],
)
def test_nobody_waits_for_a_neighbour_that_is_gone(cluster: Cluster, fate: str, cause: str) -> None:
    job = cluster.run((2, 1), "loss", fate)
    assert job.status != 0
    assert job.output.count(cause) == 1, job.output
    assert cause in job.summary["error"]


def test_sums_stay_right_after_a_neighbour_has_refused_memory(cluster: Cluster) -> None:
    job = cluster.run((3, 1), "refusal")
    assert results(job) == [[10]] * 4
    assert "cannot share memory with worker 2" in job.output


@pytest.mark.parametrize(
    ("store", "flags", "reason"),
    [("dist_async", "", "async mode has no rounds"), ("dist_sync", "--min-workers 1", "be lost")],
)
def test_workers_push_by_themselves_where_they_cannot_reduce(
    cluster: Cluster, store: str, flags: str, reason: str
) -> None:
    job = cluster.run((2, 1), "descent", store, flags=flags)
    assert results(job) == [-3] * 3
    assert "each use its link" in job.output
    assert reason in job.output
