"""What all sides of speed.py share: the click model's data and dense top, and a worker's timing.

A side is a module that gives `work` its way to train. Its arguments are RESULT_FILE, a `Plan` in
JSON, and the name of a variant. All tables start as zeros, which every system can make alike.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from bench.harness.hosts import Hosts
from bench.tables.workload import BATCH, TABLES, WIDTH, ZIPF_EXPONENT, Case, Plan

TOP_RATE = 0.5
TABLE_RATE = 50.0  # a row's gradient has few of a batch's samples in it


class Batch(NamedTuple):
    ids: torch.Tensor  # [table, sample, place in the bag]
    clicks: torch.Tensor


# Takes a step for each batch, and yields its loss.
Train = Callable[[Sequence[Batch]], Iterator[float]]


class Top(nn.Module):
    """From the tables' pooled rows, side by side, to the loss."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(TABLES * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, pooled: torch.Tensor, clicks: torch.Tensor) -> torch.Tensor:
        return functional.binary_cross_entropy_with_logits(self.layers(pooled)[:, 0], clicks)


class ClickModel(nn.Module):
    def __init__(self, tables: Sequence[nn.Module]) -> None:
        super().__init__()
        self.tables, self.top = nn.ModuleList(tables), Top()

    def forward(self, ids: torch.Tensor, clicks: torch.Tensor) -> torch.Tensor:
        pooled = [table(bags) for table, bags in zip(self.tables, ids, strict=True)]
        loss: torch.Tensor = self.top(torch.cat(pooled, 1), clicks)
        return loss


class Clicks:
    """This worker's batches. Each id votes for or against a click, which only its row can learn."""

    def __init__(self, rows: int) -> None:
        shares = torch.arange(1, rows + 1, dtype=torch.float64).pow(-ZIPF_EXPONENT).cumsum(0)
        self._shares = shares / shares[-1]
        # The popular ids lie anywhere in a table.
        self._ids = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
        self._generator = torch.Generator().manual_seed(1 + dist.get_rank())

    def draw(self, bag: int) -> Batch:
        chances = torch.rand(TABLES, BATCH, bag, dtype=torch.float64, generator=self._generator)
        ranks = torch.searchsorted(self._shares, chances)
        votes = (ranks + torch.arange(TABLES).view(-1, 1, 1)) % 2 - 0.5
        return Batch(self._ids[ranks], (votes.sum((0, 2)) > 0).float())


def _measure(train: Train, case: Case, clicks: Clicks, hosts: Hosts) -> dict[str, object]:
    # The last step is untimed too, since it has no next batch to fetch.
    batches = [clicks.draw(case.bag) for _ in range(case.untimed + case.turns * case.steps + 1)]
    sent = 0
    if leads := dist.get_rank() == 0:
        for host in range(1, hosts.count + 1):
            if case.mbits:
                hosts.shape(host, case.mbits)
            else:
                hosts.unshape(host)
        sent = hosts.bytes_sent()
    dist.barrier()
    losses, ends = zip(*((loss, time.perf_counter()) for loss in train(batches)), strict=True)
    mean_losses = torch.tensor(losses, dtype=torch.float64) / dist.get_world_size()
    dist.all_reduce(mean_losses)
    turn_ends = ends[case.untimed - 1 : -1 : case.steps]
    return {
        "ms": [1000 * (end - start) / case.steps for start, end in pairwise(turn_ends)],
        "losses": mean_losses.tolist(),
        "bytes": (hosts.bytes_sent() - sent) / len(batches) if leads else None,
        "distinct": sum(len(ids.unique()) for ids in batches[0].ids),
    }


def work(prepare: Callable[[int, str], Train]) -> None:
    """`prepare` gets the rows of a table, and the variant."""
    result, plan_text, variant = sys.argv[1:]
    plan = Plan.parse(plan_text)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    hosts = Hosts(plan.host_prefix, dist.get_world_size(), Path(result).parent)
    train, clicks = prepare(plan.rows, variant), Clicks(plan.rows)
    found = [_measure(train, case, clicks, hosts) for case in plan.cases]
    if dist.get_rank() == 0:
        Path(result).write_text(json.dumps(found), encoding="utf-8")
    dist.barrier()
    dist.destroy_process_group()
