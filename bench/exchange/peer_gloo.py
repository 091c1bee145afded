"""One rank of PyTorch's exchange: Gloo all-reduce, then SGD with momentum and weight decay.

Gradients already lie in flat buckets and are reduced in place, the mean costs no pass of its own,
and a bucket is updated while later ones travel. Several bucket sizes are timed and the fastest is
reported.

Arguments: RENDEZVOUS_FILE RANK WORKERS STEPS [ELEMENTS]; without the last, as many as ResNet-50
"""

import json
import statistics
import sys
import timeit
from typing import Any

import torch
import torch.distributed as dist

from bench.exchange.resnet50_keys import key_sizes
from bench.harness.timing import time_steps

WARM_UP_STEPS = 3
ELEMENTS_PER_MIB = 1 << 18
BUCKET_MIB = {"one flat buffer": 1024, "25 MiB buckets": 25, "4 MiB buckets": 4}


def make_optimizer(weights: Any, gradient: Any, workers: int, kernel: str) -> Any:
    weights.grad = gradient
    # On the sum of the gradients, this is lr 0.01 and decay 1e-4 on their mean.
    return torch.optim.SGD(
        [weights], lr=0.01 / workers, momentum=0.9, weight_decay=1e-4 * workers, **{kernel: True}
    )


def fastest_kernel(count: int, workers: int) -> str:
    kernels = ["fused", "foreach"]
    seconds = []
    for kernel in kernels:
        optimizer = make_optimizer(torch.ones(count), torch.ones(count), workers, kernel)
        seconds.append(min(timeit.repeat(optimizer.step, number=1, repeat=3)))
    over_all_ranks = torch.tensor(seconds)
    dist.all_reduce(over_all_ranks)
    return kernels[int(over_all_ranks.argmin())]


def median_step_ms(count: int, bucket: int, workers: int, kernel: str, steps: int) -> float:
    # Summing in place multiplies the values at every step, so they start small.
    gradients = torch.empty(count).uniform_(1e-12, 2e-12).split(bucket)
    optimizers = [make_optimizer(torch.ones_like(g), g, workers, kernel) for g in gradients]
    dist.barrier()

    def step() -> None:
        reductions = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
        for reduction, optimizer in zip(reductions, optimizers, strict=True):
            reduction.wait()
            optimizer.step()

    return statistics.median(time_steps(step, WARM_UP_STEPS, steps))


def main() -> None:
    rank, workers, steps = map(int, sys.argv[2:5])
    store = dist.FileStore(sys.argv[1], workers)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=workers)
    count = int(sys.argv[5]) if sys.argv[5:] else sum(key_sizes())
    kernel = fastest_kernel(count, workers)
    timings = {
        name: median_step_ms(count, mib * ELEMENTS_PER_MIB, workers, kernel, steps)
        for name, mib in BUCKET_MIB.items()
    }
    best = min(timings, key=timings.__getitem__)
    setup = f"PyTorch {torch.__version__}, {best}, {kernel} SGD"
    print(json.dumps({"step_ms": timings[best], "setup": setup}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
