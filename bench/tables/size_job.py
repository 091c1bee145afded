"""A worker for size.py. Usage: size_job RUN_DIRECTORY ROWS. Worker 0 prints its findings as JSON.

The first epoch makes every row and then times steps. The second changes one row in a hundred.
Each ends with a checkpoint, and the job with the table's export.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

import paceline.torch
from bench.harness.memory import SERVER, members_of
from bench.harness.timing import time_steps
from paceline import kvstore

WIDTH = 16
FILLING_BATCH, TIMED_BATCH = 1 << 16, 1 << 14
UNTIMED_STEPS, TIMED_STEPS = 10, 200
CHANGED_ONE_IN = 100
# An odd factor maps distinct numbers to distinct ids, all over the 64 bits.
SPREAD = 0x5851F42D4C957F2D


def await_checkpoint(run: Path, number: int, began: float) -> dict[str, float]:
    """The seconds of that checkpoint, and the bytes that it shares with no earlier one."""
    while len(folders := sorted(run.glob("checkpoints/step-*"))) <= number:
        time.sleep(0.005)
    seconds = time.perf_counter() - began
    earlier = {file.stat().st_ino for folder in folders[:number] for file in folder.rglob("*")}
    files = [file.stat() for file in folders[number].rglob("*") if file.is_file()]
    return {"seconds": seconds, "bytes": sum(f.st_size for f in files if f.st_ino not in earlier)}


def main(run: Path, rows: int) -> None:
    torch.set_num_threads(1)
    store = kvstore.create()
    torch.manual_seed(store.rank)
    table = paceline.torch.Embedding(None, WIDTH, optimizer="rowwise_adagrad", lr=0.05)
    optimizer = paceline.torch.DistributedOptimizer(torch.optim.SGD(table.parameters()), table)
    loader = paceline.torch.DataLoader(TensorDataset(torch.zeros(store.num_workers)))
    optimizer.track(loader=loader)

    def step(numbers: torch.Tensor) -> None:
        optimizer.zero_grad()
        table(numbers * SPREAD).sum().backward()
        optimizer.step()

    def sweep(stride: int) -> None:
        span = stride * FILLING_BATCH * store.num_workers
        for first in range(0, rows, span):
            numbers = torch.arange(first, min(first + span, rows), stride)
            step(numbers[store.rank :: store.num_workers])

    def draw() -> None:
        step(torch.randint(rows, [TIMED_BATCH]))

    found: dict[str, Any] = {}
    ended = time.perf_counter()
    for epoch in loader.epochs(2):
        for _ in loader:
            if epoch == 0:
                sweep(1)
                found["filling_seconds"] = time.perf_counter() - ended
                found["step_ms"] = time_steps(draw, UNTIMED_STEPS, TIMED_STEPS)
                servers = [each for each in members_of(os.getppid()) if each.program == SERVER]
                found["server_bytes"] = [server.bytes_now for server in servers]
            else:
                found["full"] = await_checkpoint(run, 0, ended)
                sweep(CHANGED_ONE_IN)
            found["rows"] = store.tables[0].count()
        ended = time.perf_counter()
    found["changed"] = await_checkpoint(run, 1, ended)
    if store.rank == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
