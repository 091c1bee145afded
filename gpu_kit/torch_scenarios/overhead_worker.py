"""A worker that times one training in each of the given modes. All workers have the same batch."""

import statistics
import sys
import time
from dataclasses import dataclass

import torch
from torch.nn import functional

from gpu_kit.networks import ResNet
from gpu_kit.torch_scenarios.device import open_device
from gpu_kit.torch_scenarios.job import send, sending_errors
from gpu_kit.torch_scenarios.modes import MODES
from paceline import kvstore
from paceline.torch import DistributedOptimizer

_WARM_UP_STEPS = 4
_ROUNDS = 3


@dataclass(frozen=True)
class Workload:
    name: str
    blocks: tuple[int, ...]
    width: int
    classes: int
    side: int
    batch: int
    steps: int  # in a round


_WORKLOADS = {
    "cuda": Workload("ResNet-50 in bfloat16", (3, 4, 6, 3), 64, 1000, 224, 256, 8),
    "cpu": Workload("a small ResNet", (1, 1), 8, 10, 32, 8, 3),
}


def measure(store: kvstore.KVStore, device: torch.device, mode: str) -> None:
    """A mode that is none of DistributedOptimizer's means plain PyTorch."""
    work, on_gpu = _WORKLOADS[device.type], device.type == "cuda"
    torch.manual_seed(0)
    layout = torch.channels_last if on_gpu else torch.contiguous_format
    model = ResNet(work.blocks, work.width, work.classes).to(device, memory_format=layout)  # type: ignore[call-overload]
    images = torch.randn(work.batch, 3, work.side, work.side, device=device)
    images = images.contiguous(memory_format=layout)
    labels = torch.randint(work.classes, (work.batch,), device=device)
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if mode in MODES:
        optimizer = DistributedOptimizer(optimizer, model, store=store, **MODES[mode])
    losses = []

    def train(steps: int) -> float:
        """Returns the seconds of a step."""
        store.barrier()
        began = time.monotonic()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            if isinstance(optimizer, DistributedOptimizer):
                optimizer.record(loss=loss)
        store.wait_all()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.monotonic() - began) / steps

    train(_WARM_UP_STEPS)
    seconds = statistics.median(train(work.steps) for _ in range(_ROUNDS))
    if isinstance(optimizer, DistributedOptimizer):
        optimizer.close()
    workload = f"{work.name}, batch {work.batch}"
    send(mode, workload=workload, seconds=seconds, fall=float(losses[0] - losses[-1]))


def main(device_kind: str, *modes: str) -> None:
    device = open_device(device_kind)
    store = kvstore.create(save_model=False)
    for mode in modes:
        with sending_errors(f"with {mode}"):
            measure(store, device, mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
