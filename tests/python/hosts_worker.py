"""The workers of test_hosts.py. The first argument names a function."""

import copy
import json
import os
import random
import resource
import signal
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from paceline import kvstore
from paceline.kvstore import KVStore, Optimizer, PushPull

STEPS = 10


def traffic(store: KVStore, step: Callable[[int], None]) -> float:
    """Bytes a step that this host receives, by its link's counter."""

    def received() -> int:
        store.wait_all()
        store.barrier()
        table = Path("/proc/self/net/dev").read_text()
        store.barrier()
        return int(table.partition("eth0:")[2].split()[0])

    before = received()
    for number in range(STEPS):
        step(number)
    return (received() - before) / STEPS


def sums(manner: str = "together") -> object:
    """Keys go in any order, and a worker leaves some without values. Traffic is in models."""
    store = kvstore.create("dist_sync", host_reduction=manner == "together")
    sizes = {"large": 500_003, "middle": 40_000, "small": 5}
    arrays = {key: np.zeros(size, np.float32) for key, size in sizes.items()}
    pattern = np.arange(sizes["large"], dtype=np.float32) % 1000
    store.init(list(arrays), list(arrays.values()))

    def weight(rank: int, key: str, step: int) -> int:
        return 0 if key == "middle" and rank == step % store.num_workers else 1

    def step(number: int) -> None:
        for key in random.sample(list(arrays), len(arrays)):
            array = arrays[key]
            array[:] = pattern[: len(array)] * (store.rank + number)
            store.exchange(PushPull(key, array, array, weight=weight(store.rank, key, number)))
        store.wait_all()
        for key, array in arrays.items():
            ranks = range(store.num_workers)
            factor = sum(weight(rank, key, number) * (rank + number) for rank in ranks)
            assert np.array_equal(array, pattern[: len(array)] * factor)

    return {"traffic": traffic(store, step) / (4 * sum(sizes.values()))}


def pytorch() -> object:
    """A model for each kind of update, beside copies that train on all workers' batches."""
    import torch
    from torch import distributed, nn

    from paceline.torch import DistributedOptimizer

    store = kvstore.create()
    local = [int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])]
    assert local == [store.local_rank, store.num_local_workers]
    distributed.init_process_group("gloo")
    ranks = torch.tensor(store.rank)
    distributed.all_reduce(ranks)
    assert ranks == sum(range(store.num_workers))
    distributed.destroy_process_group()

    def sgd(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(models: nn.ModuleList, optimizers: list, batch: torch.Tensor) -> None:
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            (model(batch) - 1).square().mean().backward()
            optimizer.step()

    def weights(models: nn.Module) -> torch.Tensor:
        return nn.utils.parameters_to_vector(models.parameters()).detach()

    torch.manual_seed(0)
    models = nn.ModuleList(
        nn.Sequential(nn.Linear(400, 500), nn.Tanh(), nn.Linear(500, 50)) for _ in range(2)
    )
    first, alone = weights(models), copy.deepcopy(models)
    data = torch.randn(STEPS, store.num_workers, 4, 400)
    plain = [sgd(model) for model in alone]
    for batches in data:
        step(alone, plain, batches)

    optimizers = [
        DistributedOptimizer(sgd(model), model, update=update)
        for model, update in zip(models, ("workers", "servers"), strict=True)
    ]
    sent = traffic(store, lambda n: step(models, optimizers, data[n, store.rank]))
    ours, truth = weights(models), weights(alone)
    return {
        "local": local,
        "elements": len(ours),
        "traffic": sent / (4 * len(ours)),
        "error": float((ours - truth).norm() / (truth - first).norm()),
        "checksum": int(ours.view(torch.int32).sum()),
    }


def compressed() -> object:
    """Takes a checkpoint halfway, or goes on from it."""
    store = kvstore.create("dist_sync", wire_dtype="bfloat16")
    store.set_gradient_compression({"type": "2bit", "threshold": 2})
    store.set_optimizer(Optimizer("sgd", learning_rate=0.1, momentum=0.5))
    weights = np.zeros(200_000, np.float32)
    store.broadcast("key", weights, weights)
    first = store.resumed.step if store.resumed else 0
    for step in range(first, 6):
        if step == 3 and not store.resumed:
            store.checkpoint(step)
        gradient = np.random.default_rng([step, store.rank]).random(len(weights), np.float32)
        store.pushpull("key", gradient, weights)
    return {"first": first, "mean": float(weights.mean()), "checksum": zlib.crc32(weights.data)}


def loss(fate: str) -> None:
    store = kvstore.create("dist_sync")
    array = np.ones(500_000, np.float32)
    store.init("key", array)
    store.pushpull("key", array)
    if store.rank != 1:
        store.pushpull("key", array)
    elif fate == "dies":
        os.kill(os.getpid(), signal.SIGKILL)


def refusal() -> object:
    """Worker 2 has no room for worker 0's memory, which worker 1 has taken by then."""
    store = kvstore.create("dist_sync")
    store.init("key", np.zeros(1_000_000, np.float32))
    if store.rank == 2:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
    store.barrier()
    try:
        store.allocate(1 << 30 if store.rank == 0 else 1)
    except kvstore.Error as error:
        print(error)
    array = store.allocate(20_000_000)[:1_000_000]
    array[:] = store.rank + 1
    store.exchange(PushPull("key", array, array)).wait()
    return np.unique(array).tolist()


def descent(kind: str) -> object:
    store = kvstore.create(kind)
    array = np.zeros(100, np.float32)
    store.init("key", array)
    store.set_optimizer(Optimizer("sgd", learning_rate=1))
    store.push("key", array + 1)
    store.barrier()
    store.pull("key", array)
    return float(array.mean())


if __name__ == "__main__":
    print("RESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
