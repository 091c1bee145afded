"""Trains torchvision's ResNet-50 on one fixed batch: float32, channels-last, one thread.

Arguments: BATCH STEPS
"""

import json
import sys

import torch
import torchvision

from bench.harness.timing import time_steps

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

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    times = time_steps(step, WARM_UP_STEPS, steps - WARM_UP_STEPS)
    rate = 1000 * batch * len(times) / sum(times)
    print(json.dumps({"samples_per_sec": rate, "setup": f"PyTorch {torch.__version__}"}))


if __name__ == "__main__":
    main()
