"""The click model under DDP with sparse gradients. It uses nothing of Paceline's."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from bench.tables.click_job import TABLE_RATE, TOP_RATE, Batch, ClickModel, Train, work
from bench.tables.workload import TABLES, WIDTH


def prepare(rows: int, _variant: str) -> Train:
    tables = [
        nn.EmbeddingBag(rows, WIDTH, mode="mean", sparse=True, _weight=torch.zeros(rows, WIDTH))
        for _ in range(TABLES)
    ]
    model = ClickModel(tables)
    optimizer = torch.optim.SGD(model.top.parameters(), TOP_RATE)
    optimizer.add_param_group({"params": model.tables.parameters(), "lr": TABLE_RATE})
    # The replicas are equal already.
    wrapper = nn.parallel.DistributedDataParallel(model, init_sync=False)

    def train(batches: Sequence[Batch]) -> Iterator[float]:
        for batch in batches:
            optimizer.zero_grad()
            loss = wrapper(*batch)
            loss.backward()
            optimizer.step()
            yield loss.item()

    return train


if __name__ == "__main__":
    work(prepare)
