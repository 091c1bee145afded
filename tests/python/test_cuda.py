"""CUDA tensors, on the simulation of CUDA. This proves our logic, and nothing about a real card."""

import os

import pytest

from conftest import TIMEOUT, Launcher
from foreign_tensors import CUDA, Foreign
from paceline import Error, kvstore

MODULE = os.environ.get("SIMULATED_MODULE", "")

SCRIPT = """
    import sys
    import numpy as np, paceline
    from paceline.kvstore import Optimizer, PushPull
    from simulated_gpu import Gpu, GpuTensor

    COUNT = 50_000
    kv = paceline.kvstore.create("dist_device_sync")
    # Its first use of another GPU must leave this thread on its own.
    first = GpuTensor(Gpu(3), COUNT, 1 + kv.rank)
    gpu = Gpu(1 + kv.rank)
    kv.init("w", first)
    gpu.demand_current()
    weights, seen = GpuTensor(gpu, COUNT, -1), []
    kv.pull("w", weights)
    assert (weights.now == 1).all()
    kv.set_optimizer(Optimizer(learning_rate=1))

    for step, half in enumerate((False, True)):
        gradient = GpuTensor(gpu, COUNT, 100, half)
        gpu.synchronize()
        go = gpu.hold()
        gradient.fill(1 + kv.rank)
        gpu.queue(lambda: seen.append(weights.now[0]))
        ticket = kv.exchange(PushPull("w", gradient, weights))
        early = ticket.done(float(sys.argv[1]))
        go.set()
        assert not early, "the store did not wait for the stream"
        ticket.wait()
        assert seen[-1] == 1 - 3 * step and (weights.now == -2 - 3 * step).all()
        assert gradient.exports == weights.exports == 0

    gradient.fill(2)
    kv.push("w", gradient)
    gradient.fill(np.nan)
    half, host = GpuTensor(gpu, COUNT, 0, True), np.zeros(COUNT, np.float32)
    kv.pull("w", half)
    kv.pull("w", [weights, host])
    assert all((values == -9).all() for values in (half.now, weights.now, host))
"""


@pytest.mark.skipif(not MODULE, reason="this build has no CUDA module")
def test_tensors_are_taken_in_stream_order(launch: Launcher) -> None:
    launch(SCRIPT, 0.2, flags=["-s", 1], env={"PACELINE_CUDA_MODULE": MODULE})
    # The check can fail: it does where streams ignore events.
    broken = {"PACELINE_CUDA_MODULE": MODULE, "SIMULATED": "no-waits"}
    job = launch(SCRIPT, TIMEOUT, flags=["-s", 1], env=broken, check=False)
    assert "AssertionError" in job.output


ADJOINING = """
    import paceline
    from paceline.kvstore import PushPull
    from simulated_gpu import Gpu, adjoining_tensors

    kv = paceline.kvstore.create("dist_device_sync")
    first, second = adjoining_tensors(Gpu(0), 1024, (1, 10))
    kv.init(["first", "second"], [first, second])
    kv.exchange([PushPull("first", first, first), PushPull("second", second, second)]).wait()
    assert (first.now == 2).all() and (second.now == 20).all()
"""


@pytest.mark.skipif(not MODULE, reason="this build has no CUDA module")
def test_tensors_need_no_cudnn_and_may_lie_in_allocations_that_adjoin(launch: Launcher) -> None:
    env = {"PACELINE_CUDA_MODULE": MODULE, "SIMULATED": "no-cudnn"}
    launch(ADJOINING, flags=["-s", 1], env=env)


def test_a_missing_module_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PACELINE_CUDA_MODULE", "/no/such/module.so")
    with pytest.raises(Error, match="/no/such/module"):
        kvstore.create().init("w", Foreign(64, [4], device=(CUDA, 0)))
