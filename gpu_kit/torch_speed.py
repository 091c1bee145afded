"""PyTorch's side of the training speed. It prints one JSON object.

Usage: python -m gpu_kit.torch_speed CONTEXT links
       python -m gpu_kit.torch_speed CONTEXT eager|compiled NETWORK STEPS
"""

import json
import sys
import time
from pathlib import Path

import torch

from gpu_kit.context import Context
from gpu_kit.networks import CLASSES, build_network

WARM_UP_STEPS = 3


def now(context: Context) -> float:
    if context.full_size:
        torch.cuda.synchronize()
    return time.perf_counter()


def link_rates(context: Context) -> dict[str, float]:
    """In bytes a second, each the best of a few copies."""
    size = (256 if context.full_size else 16) << 20

    def rate(source: torch.Tensor, target: torch.Tensor) -> float:
        seconds = []
        for _ in range(6):
            start = now(context)
            target.copy_(source, non_blocking=True)
            seconds.append(now(context) - start)
        return size / min(seconds)

    torch.set_num_threads(1)
    host = torch.ones(size, dtype=torch.uint8, pin_memory=context.full_size)
    there = torch.ones(size, dtype=torch.uint8, device=context.torch_device)
    return {
        "upload": rate(host, there),
        "download": rate(there, host),
        # A copy reads and writes each byte.
        "memory": 2 * rate(host, torch.ones(size, dtype=torch.uint8)),
    }


def train(context: Context, network: str, compiled: bool, steps: int) -> list[float]:
    """Images a second in each repeat.

    It has channels-last, autocast, cuDNN's benchmark mode, fused SGD, and a batch that stays there.
    """
    device = context.torch_device
    dtype = context.dtype if context.full_size else "float32"
    if context.full_size:
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    model = build_network(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=dtype == "float16")
    images = torch.randn(context.batch, 3, context.side, context.side, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (context.batch,), device=device)
    if compiled:
        # Code for a CPU would take minutes to build, so there the model is only traced.
        model = torch.compile(model, backend="inductor" if context.full_size else "eager")
    mixed = dtype != "float32"

    def seconds_for(count: int) -> float:
        start = now(context)
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device, getattr(torch, dtype) if mixed else None, enabled=mixed):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return now(context) - start

    seconds_for(WARM_UP_STEPS)
    timed = steps - WARM_UP_STEPS
    return [context.batch * timed / seconds_for(timed) for _ in range(context.repeats)]


def main() -> None:
    context = Context.load(Path(sys.argv[1]))
    if sys.argv[2] == "links":
        print(json.dumps(link_rates(context)))
    else:
        mode, network, steps = sys.argv[2:]
        print(json.dumps({"rates": train(context, network, mode == "compiled", int(steps))}))


if __name__ == "__main__":
    main()
