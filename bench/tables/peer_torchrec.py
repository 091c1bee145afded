"""The click model under TorchRec on CPUs, with the tables' SGD fused into FBGEMM's backward pass.

The variant is the sharding: `table-wise` or `column-wise`. Its pipeline sends the next batch's ids
during a step, and they travel in 32 bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable

from bench.tables.click_job import TABLE_RATE, TOP_RATE, Batch, Top, Train, work
from bench.tables.workload import BATCH, HOSTS, TABLES, WIDTH

NAMES = [f"table{number}" for number in range(TABLES)]
CPU = torch.device("cpu")


@dataclass
class JaggedBatch(Pipelineable):  # type: ignore[misc]
    ids: Any
    clicks: torch.Tensor

    @staticmethod
    def of(batch: Batch) -> "JaggedBatch":
        lengths = torch.full([TABLES * BATCH], batch.ids.shape[2], dtype=torch.int32)
        ids = KeyedJaggedTensor(NAMES, batch.ids.flatten().int(), lengths=lengths)
        return JaggedBatch(ids, batch.clicks)

    def to(self, device: torch.device, non_blocking: bool) -> "JaggedBatch":
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        """A CPU has no streams."""


class ShardedClickModel(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        configs = [
            EmbeddingBagConfig(
                rows,
                WIDTH,
                name,
                feature_names=[name],
                pooling=PoolingType.MEAN,
                weight_init_min=0.0,
                weight_init_max=0.0,
            )
            for name in NAMES
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.top = Top()

    def forward(self, batch: JaggedBatch) -> tuple[torch.Tensor, torch.Tensor]:
        loss = self.top(self.tables(batch.ids).values(), batch.clicks)
        return loss, loss.detach()


def prepare(rows: int, sharding: str) -> Train:
    model = ShardedClickModel(rows)
    apply_optimizer_in_backward(torch.optim.SGD, model.tables.parameters(), {"lr": TABLE_RATE})
    # The pooled rows come in order of rank, and so need no permutation.
    places = {
        name: sharding_plan.table_wise(number * HOSTS // TABLES, compute_kernel="fused")
        if sharding == "table-wise"
        else sharding_plan.column_wise(list(range(HOSTS)), compute_kernel="fused")
        for number, name in enumerate(NAMES)
    }
    sharder = EmbeddingBagCollectionSharder()
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, places, sharder, 1, dist.get_world_size(), "cpu"
    )
    sharded = DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    optimizer = torch.optim.SGD(model.top.parameters(), TOP_RATE)
    pipeline = TrainPipelineSparseDist(sharded, optimizer, CPU)

    def train(batches: Sequence[Batch]) -> Iterator[float]:
        jagged = iter([JaggedBatch.of(batch) for batch in batches])
        for _ in batches:
            yield pipeline.progress(jagged).item()

    return train


if __name__ == "__main__":
    work(prepare)
