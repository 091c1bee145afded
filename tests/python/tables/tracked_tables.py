"""Trains the twins' model as a tracked script. Its one argument has its options, as JSON."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import table_twins as twins
import torch

from paceline import kvstore
from paceline.torch import DataLoader, DistributedOptimizer


def main(update=None, store=None, events=(), accumulation=1, drawn=False) -> None:
    """Each of the `events` happens once: [rank, step, a signal or the name of a file to await]."""
    store = kvstore.create(store)
    torch.manual_seed(store.rank)
    model = twins.Model()
    if drawn:  # its rows are made in training, from worker 0's seed
        model.bags["sgd"] = type(model.bags["sgd"])(None, twins.WIDTH, admit_after=2)
    optimizer = twins.make_optimizer(model.parameters())
    optimizer = DistributedOptimizer(optimizer, model, update=update)
    # On a resume and on a joiner, this must not replace the trained rows.
    model.singles.load_state_dict(twins.Model(plain=True).singles.state_dict())
    scheduler = twins.make_scheduler(optimizer)
    size = twins.BATCH // store.planned_workers
    loader = DataLoader(
        twins.samples(), size, collate_fn=twins.collate, prefetch_rows=model.look_ups
    )
    optimizer.track(loader=loader, scheduler=scheduler)
    for epoch in loader.epochs(twins.EPOCHS):
        for batch in loader:
            number = epoch * twins.STEPS + loader.index
            for rank, step, event in events:
                if rank in (store.rank, None) and step == number:
                    happen(event, Path(f"{Path(sys.argv[0]).stem}-{rank}-{step}"))
            if store.joined_late:
                Path("entered").touch()
            if store.members < store.planned_workers and not Path("entered").exists():
                time.sleep(0.5)
            if (number + 1) % accumulation:
                with optimizer.no_sync():
                    model(batch).backward()
                continue
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if store.place == 0:
            with torch.no_grad():
                model(twins.batches()[0])
    torch.save(model.state_dict(), f"final-{store.place}.pt")


def happen(event: str, done: Path) -> None:
    if done.exists():
        return
    done.touch()
    if event.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, event))
        return
    print("awaiting", event, flush=True)
    while not Path(event).exists():
        time.sleep(0.02)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
