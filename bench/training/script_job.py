"""A worker that trains whenever script_speed.py gives its job a turn.

Usage: script_job.py SOCKET ddp|optimizer. With `ddp` it uses nothing of Paceline's.
Worker 0 reads lines of "MODEL STEPS" from the socket, and answers each with the seconds of a step.
"""

import functools
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

Loss = Callable[[nn.Module], torch.Tensor]


def gpt2() -> tuple[nn.Module, Loss]:
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model: nn.Module) -> Any:
        tokens = torch.randint(1024, (4, 64))
        return model(input_ids=tokens, labels=tokens).loss

    config = GPT2Config(vocab_size=1024, n_positions=64, n_embd=128, n_layer=2, n_head=4)
    return GPT2LMHeadModel(config), loss


def resnet18() -> tuple[nn.Module, Loss]:
    import torchvision

    def loss(model: nn.Module) -> torch.Tensor:
        scores = model(torch.randn(16, 3, 32, 32))
        return nn.functional.cross_entropy(scores, torch.randint(1000, (16,)))

    return torchvision.models.resnet18(), loss


def empty() -> tuple[nn.Module, Loss]:
    """As many tensors as that GPT-2 has, and next to no arithmetic."""
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(14)))
    return layers, lambda model: model(torch.ones(4, 2)).square().sum()


@functools.cache
def training(name: str, way: str) -> Callable[[], None]:
    model, loss = {"gpt2": gpt2, "resnet18": resnet18, "empty": empty}[name]()
    optimizer: torch.optim.Optimizer
    if name == "gpt2":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from paceline.torch import DistributedOptimizer

        optimizer = DistributedOptimizer(optimizer, model)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss(model))
        optimizer.step()

    return step


def take_turn(line: str, way: str) -> float:
    name, steps = line.split()
    step = training(name, way)
    step()  # fills the caches, and brings the workers into step
    began = time.perf_counter()
    for _ in range(int(steps)):
        step()
    return (time.perf_counter() - began) / int(steps)


def main(path: str, way: str) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as turns:
        if leads := dist.get_rank() == 0:
            connection.connect(path)
        while True:
            line = [turns.readline() if leads else ""]
            dist.broadcast_object_list(line)
            if not line[0]:
                break
            seconds = take_turn(line[0], way)
            dist.barrier()
            if leads:
                print(seconds, file=turns, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
