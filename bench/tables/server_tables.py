"""The click model with its tables on Paceline's servers, which get one look-up for all of them.

With the variant `ahead`, that is the next batch's, and otherwise the present one's.
"""

from collections.abc import Iterator, Sequence

import torch

import paceline.torch
from bench.tables.click_job import TABLE_RATE, TOP_RATE, Batch, ClickModel, Train, work
from bench.tables.workload import TABLES, WIDTH
from paceline import kvstore


def prepare(rows: int, variant: str) -> Train:
    kvstore.create(save_model=False)
    tables = [
        paceline.torch.EmbeddingBag(
            rows, WIDTH, mode="mean", optimizer="sgd", lr=TABLE_RATE, init="zeros"
        )
        for _ in range(TABLES)
    ]
    model = ClickModel(tables)
    sgd = torch.optim.SGD(model.parameters(), TOP_RATE)
    optimizer = paceline.torch.DistributedOptimizer(sgd, model)
    lead = 1 if variant == "ahead" else 0

    def train(batches: Sequence[Batch]) -> Iterator[float]:
        for number, batch in enumerate(batches):
            for wanted in batches[number + lead if number else 0 : number + lead + 1]:
                paceline.torch.prefetch(dict(zip(tables, wanted.ids, strict=True)))
            optimizer.zero_grad()
            loss = model(*batch)
            loss.backward()
            optimizer.step()
            yield loss.item()

    return train


if __name__ == "__main__":
    work(prepare)
