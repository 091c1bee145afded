"""A tracked script with a small model, which sleeps as long as a device would take for its batch.

Arguments: BATCH STEPS BALANCES RATE CHANGE_STEP LATER_RATE
"""

import sys
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

from paceline import kvstore
from paceline.torch import DataLoader, DistributedOptimizer


def main() -> None:
    batch, steps, balances, rate, change_step, later_rate = map(float, sys.argv[1:])
    samples = int(batch * steps) * kvstore.create().num_workers
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(samples, 256), torch.randint(10, (samples,)))
    loader = DataLoader(data, int(batch), shuffle=True, num_workers=2, balance=bool(balances))
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01, 0.9), model)
    optimizer.track(loader=loader)
    for _ in loader.epochs(1):
        for inputs, labels in loader:
            seconds = len(inputs) / (rate if loader.index < change_step else later_rate)
            due = time.monotonic() + seconds
            loss = nn.functional.cross_entropy(model(inputs), labels)
            time.sleep(max(due - time.monotonic(), 0))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()


if __name__ == "__main__":
    main()
