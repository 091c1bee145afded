"""A script with all that makes a resume hard. Its one argument is a Recipe, as JSON."""

import copy
import json
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from paceline import kvstore
from paceline.torch import DataLoader, DistributedOptimizer


@dataclass
class Recipe:
    samples: int = 83
    batch_size: int = 4
    epochs: int = 3
    width: int = 8
    narrows: bool = False  # the last layer, to bfloat16
    sparse: bool = False  # the model has an embedding, which SparseAdam trains
    update: str = "workers"
    store: str | None = None
    processes: int = 0
    accumulation: int = 1
    scales_loss: bool = False
    unfreezes_in_epoch: int | None = None
    # Each of these happens once in a folder: [rank, epoch, index, a signal or a wait].
    events: list = field(default_factory=list)
    breaks: bool = False  # out of the last epoch, as early stopping does
    # What worker 0 alone does with other weights in each batch: "tries" or "keeps" them.
    first_loads: str | None = None
    first_dies_at_end: bool = False
    journal: str = ""  # a folder, where each process notes its batches


class Points(torch.utils.data.Dataset):
    def __init__(self, count: int, augments: bool = True) -> None:
        self.points = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
        self.augments = augments

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int):
        noise = torch.randn(6) * random.random() * np.random.rand() if self.augments else 0
        return self.points[index] + noise / 4, int(self.points[index, 0] > 0), index


class Counts:
    def __init__(self) -> None:
        self.batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state) -> None:
        self.batches = state["batches"]


def make_model(width: int = 8) -> nn.Module:
    first = nn.Linear(6, width).requires_grad_(False)
    middle = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(first, *middle, nn.Linear(width, 2))


class Sparse(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(40, 2, sparse=True)

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits + self.table((logits[:, 0].abs() * 30).long() % 40)


def train(recipe: Recipe, store: kvstore.KVStore, on_batch: Callable[..., None]) -> dict:
    """Returns all final state."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(store.rank)
    model = make_model(recipe.width)
    if recipe.narrows:
        model[-1].bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    loader = DataLoader(
        Points(recipe.samples), recipe.batch_size, shuffle=True, num_workers=recipe.processes
    )
    validation = DataLoader(Points(21, augments=False), 4)
    inners = [torch.optim.AdamW(model.parameters(), 0.01)]
    if recipe.sparse:
        inners.append(torch.optim.SparseAdam(model.append(Sparse())[-1].parameters(), 0.01))
    local = recipe.update == "servers" and recipe.scales_loss
    optimizer, *others = [
        DistributedOptimizer(each, model, update=recipe.update, store=store, local_gradients=local)
        for each in inners
    ]
    steps = recipe.epochs * (len(loader) // recipe.accumulation)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3, enabled=recipe.scales_loss)
    average, counts = torch.optim.swa_utils.AveragedModel(model), Counts()
    optimizer.track(loader=loader, scheduler=scheduler, scaler=scaler)
    optimizer.track(average=average, counts=counts)
    for epoch in loader.epochs(recipe.epochs):
        smoothing = random.random() / 10
        model.train()
        if epoch == recipe.unfreezes_in_epoch:
            model[0].requires_grad_(True)
        for points, labels, indices in loader:
            on_batch(epoch, loader.index, indices.tolist(), counts.batches, scheduler.last_epoch)
            loss = nn.functional.cross_entropy(model(points), labels, label_smoothing=smoothing)
            counts.batches += 1
            if counts.batches % recipe.accumulation > 0:
                with optimizer.no_sync():
                    scaler.scale(loss).backward()
                continue
            scaler.scale(loss).backward()
            for each in (optimizer, *others):
                scaler.step(each)
                each.zero_grad()
            scaler.update()
            if scheduler.last_epoch < steps or recipe.accumulation == 1:
                scheduler.step()
            optimizer.record(loss=loss)
            if recipe.first_loads and store.rank == 0:
                own = copy.deepcopy(model.state_dict())
                model.load_state_dict(average.module.state_dict())
                if recipe.first_loads == "tries":
                    model.load_state_dict(own)
        average.update_parameters(model)
        model.eval()
        with torch.no_grad():
            right = [(model(x).argmax(1) == y).float() for x, y, _ in validation]
        optimizer.end_epoch(accuracy=torch.cat(right).mean())
        if recipe.breaks and epoch + 1 == recipe.epochs:
            break
    optimizer.synchronize()
    return {
        "model": model.state_dict(),
        "average": average.state_dict(),
        "scale": scaler.get_scale(),
        "schedule": scheduler.last_epoch,
        "planned steps": steps,
        "batches": counts.batches,
    }


def main() -> None:
    recipe = Recipe(**json.loads(sys.argv[1]))
    store = kvstore.create(recipe.store)
    journal = Path(recipe.journal)
    journal.mkdir(exist_ok=True)
    entered = journal / "entered"
    awaits_joiner, deadline = False, time.monotonic() + 70

    def on_batch(epoch, index, indices, batches, schedule) -> None:
        nonlocal awaits_joiner
        if store.joined_late:
            entered.touch()
        for number, (rank, *moment, event) in enumerate(recipe.events):
            done = journal / f"event-{number}"
            if rank not in (store.rank, None) or [epoch, index] < moment or done.exists():
                continue
            if event == "await joiner":
                awaits_joiner = True
                continue
            if event == "await departure":
                time.sleep(0.5 * (store.members > 1))
                continue
            done.touch()
            os.kill(os.getpid(), getattr(signal, event))
        if awaits_joiner and not entered.exists():
            assert time.monotonic() < deadline, "no worker has joined"
            time.sleep(1)
        line = {"epoch": epoch, "index": index, "indices": indices, "batches": batches}
        line |= {"schedule": schedule, "joiner": store.joined_late, "members": store.members}
        with (journal / f"{os.getpid()}.jsonl").open("a") as file:
            print(json.dumps(line), file=file)

    torch.save(train(recipe, store, on_batch), journal / f"final-{store.place}.pt")
    if recipe.first_dies_at_end and store.place == 0:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
