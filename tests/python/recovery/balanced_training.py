"""Balanced workers that take turns at being slow.

Arguments: FOLDER SECONDS_FOR_A_SLOW_SAMPLE compare|elastic
"""

import copy
import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from paceline import kvstore
from paceline.torch import DataLoader, DistributedOptimizer
from paceline.torch._average import bucket

FOLDER, PACE = Path(sys.argv[1]), float(sys.argv[2])
BATCH = 8
store = kvstore.create()


class Points(torch.utils.data.Dataset):
    """The last of a sample stands for its augmentation."""

    def __init__(self, count: int) -> None:
        self.points = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int):
        return self.points[index], int(self.points[index, 0] > 0), index, torch.rand(())


def make(update: str, limit: float | None = None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    inner = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    whole = copy.deepcopy(model)
    return model, whole, DistributedOptimizer(inner, model, update=update, max_grad_norm=limit)


def note(scenario: str, epoch: int, indices, noise, dies: bool = False) -> None:
    line = {"scenario": scenario, "epoch": epoch, "indices": indices.tolist(), "dies": dies}
    line |= {"rank": store.rank, "joiner": store.joined_late, "process": os.getpid()}
    line["noise"] = list(zip(indices.tolist(), noise.tolist(), strict=True))
    with (FOLDER / f"{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def compare(scenario: str, update="workers", every=1, tracks=False, limit=None, **options) -> None:
    """With a model that takes the job's whole batches by itself."""
    model, whole, optimizer = make(update, limit)
    data = Points(611)
    loader = DataLoader(data, BATCH, balance=True, **options)
    if tracks:
        optimizer.track(loader=loader)
    if store.rank == 0 and tracks:
        next(iter(loader))  # one worker may look at the data alone
    taken = 0
    for epoch in loader.epochs(2) if tracks else range(2):
        for points, labels, indices, noise in loader:
            note(scenario, epoch, indices, noise)
            time.sleep(len(points) * PACE / (1 if store.rank == 2 * epoch else 4))
            taken += 1
            with optimizer.no_sync() if taken % every else nullcontext():
                nn.functional.cross_entropy(model(points), labels).backward()
            if taken % every == 0:
                optimizer.step()
                optimizer.zero_grad()
    optimizer.close()

    alone = torch.optim.SGD(whole.parameters(), 0.05, momentum=0.9)
    for taken, points in enumerate(data.points.split(3 * BATCH) * 2, 1):
        nn.functional.cross_entropy(whole(points), (points[:, 0] > 0).long()).backward()
        if taken % every == 0:
            if limit is not None:
                nn.utils.clip_grad_norm_(whole.parameters(), limit)
            alone.step()
            alone.zero_grad()
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=1e-5)
    print(scenario, "matches whole batches", flush=True)


def lose_and_gain() -> None:
    model, _, optimizer = make("workers")
    loader = DataLoader(Points(1211), BATCH, shuffle=True, num_workers=1, balance=True)
    optimizer.track(loader=loader)
    deadline = time.monotonic() + 120
    for epoch in loader.epochs(2):
        for points, labels, indices, noise in loader:
            dies = store.rank == 0 and not store.joined_late and loader.index == 20
            note("elastic", epoch, indices, noise, dies)
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            if store.members < 3 and loader.index > 30:
                assert time.monotonic() < deadline, "no worker has joined"
                time.sleep(1)
            time.sleep(len(points) * PACE / (1 if store.rank == 0 else 4))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), labels).backward()
            optimizer.step()


if sys.argv[3] == "elastic":
    lose_and_gain()
else:
    bucket.find_host_group = mock.Mock(side_effect=AssertionError("a group hides a slow GPU"))
    compare("accumulated", every=2, tracks=True)
    compare("untracked", num_workers=1)
    compare("servers", "servers", limit=0.3, max_batch_size=9 if store.rank == 1 else None)
