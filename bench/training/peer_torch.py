"""Trains torchvision's ResNet-50 on one fixed batch: float32, channels-last, one thread.

Usage: torch_trainer.py BATCH STEPS
"""

import json
import sys
import time

import torch
import torchvision

WARM_UP_STEPS = 3


def main() -> None:
    batch, steps = map(int, sys.argv[1:])
    torch.set_num_threads(1)
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True
    )
    images = torch.empty(batch, 3, 224, 224, memory_format=torch.channels_last).uniform_(-1, 1)
    labels = torch.randint(1000, (batch,))

    ends = []
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    rate = batch * (steps - WARM_UP_STEPS) / (ends[-1] - ends[WARM_UP_STEPS - 1])
    print(json.dumps({"samples_per_sec": rate, "setup": f"PyTorch {torch.__version__}"}))


if __name__ == "__main__":
    main()
