"""One of two launched workers, which trains the same networks under DDP and through Paceline.

Usage: ddp_worker.py RESULT_FILE STEPS full|quick
"""

import gzip
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchvision
from torch import nn

from paceline.torch import DistributedOptimizer

ROOT = Path(__file__).resolve().parents[2]
FASHION = Path(os.environ.get("PACELINE_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer]
    batches: list[Batch]  # this worker's


def read_idx(name: str, header: int, count: int) -> torch.Tensor:
    with gzip.open(FASHION / name) as file:
        return torch.tensor(np.frombuffer(file.read(header + count), np.uint8, offset=header))


def resnet_task(steps: int, quick: bool) -> Task:
    shape = (steps, dist.get_world_size(), 8 if quick else 32)
    count = int(np.prod(shape))
    images = read_idx("train-images-idx3-ubyte.gz", 16, count * 28 * 28).view(*shape, 1, 28, 28)
    labels = read_idx("train-labels-idx1-ubyte.gz", 8, count).view(shape).long()
    images = (images / 127.5 - 1).expand(-1, -1, -1, 3, -1, -1)
    resnet = torchvision.models.resnet
    shallow = partial(resnet.ResNet, resnet.BasicBlock, [1, 1, 1, 1])
    return Task(
        partial(shallow if quick else resnet.resnet18, num_classes=10),
        partial(torch.optim.SGD, lr=0.001, momentum=0.9, weight_decay=1e-4),
        list(zip(images[:, dist.get_rank()], labels[:, dist.get_rank()], strict=True)),
    )


def transformer_task(steps: int, quick: bool) -> Task:
    sys.path.append(str(ROOT / "examples"))
    from transformer import Transformer

    # Any fixed bytes with a pattern would do.
    text = read_idx("t10k-images-idx3-ubyte.gz", 16, 1 << 20).long()
    shape = (steps, dist.get_world_size(), 2 if quick else 16, 65)
    windows = text[: int(np.prod(shape))].view(shape)[:, dist.get_rank()]
    return Task(
        Transformer,
        partial(torch.optim.AdamW, lr=3e-3, weight_decay=0.1),
        [(window[:, :-1], window[:, 1:]) for window in windows],
    )


def train(task: Task, mode: str) -> list[float]:
    """The loss of each step, as the mean over the workers."""
    torch.manual_seed(dist.get_rank())
    dtype = torch.float64 if mode == "ddp64" else torch.float32
    model = task.model().to(dtype)
    optimizer = task.optimizer(model.parameters())
    if mode.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = DistributedOptimizer(
            optimizer, model, update="servers" if mode == "servers" else "workers"
        )
    losses = []
    for inputs, targets in task.batches:
        optimizer.zero_grad()
        logits = model(inputs.to(dtype) if inputs.is_floating_point() else inputs)
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    total = torch.tensor(losses, dtype=torch.float64)
    dist.all_reduce(total)
    return (total / dist.get_world_size()).tolist()


def main() -> None:
    steps, quick = int(sys.argv[2]), sys.argv[3] == "quick"
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    tasks = {"resnet": resnet_task(steps, quick), "transformer": transformer_task(steps, quick)}
    modes = ["ddp32", "workers", "servers"] + ([] if quick else ["ddp64"])
    result = {name: {mode: train(task, mode) for mode in modes} for name, task in tasks.items()}
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(result), encoding="utf-8")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
