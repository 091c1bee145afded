"""One worker of `./run bench diloco`: the same transformer, data and optimizer under each system.

Usage: diloco_job.py PERIODS SEQUENCES paceline, which takes its local steps from the launcher, or
diloco_job.py PERIODS SEQUENCES torchft RANK ADDRESS LIGHTHOUSE FRAGMENTS DELAY.
Worker 0 prints its figures as JSON.
"""

import json
import sys
import time
from typing import Any

import torch
from torch import nn

WORKERS, PERIOD = 4, 30
SYMBOLS, LENGTH, WIDTH, LAYERS = 256, 32, 192, 6


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))
        self._mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, symbols: torch.Tensor) -> Any:
        hidden = self.symbols(symbols) + self.places.weight
        for layer in self.layers:
            hidden = layer(hidden, self._mask, is_causal=True)
        return self.head(hidden)

    def fragments(self, count: int) -> list[nn.Module]:
        """Of nearly equal size, if `count` divides the layers."""
        parts = [nn.ModuleList(list(self.layers)[first::count]) for first in range(count)]
        parts[0].extend([self.symbols, self.places])
        parts[-1].append(self.head)
        return list(parts)


class Training:
    """The task is to go on counting, from any symbol and in strides of 1 to 8."""

    def __init__(self, periods: int, sequences: int) -> None:
        torch.manual_seed(0)
        self.model = Transformer()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-4, fused=True)
        self._periods = periods
        self._sequences = sequences

    def run(self, optimizer: torch.optim.Optimizer, rank: int) -> dict[str, Any]:
        """The first two periods fill the pipeline, and are not timed."""
        torch.manual_seed(1 + rank)
        first = self.period(optimizer)[1]
        self.period(optimizer)
        timed = [self.period(optimizer) for _ in range(self._periods)]
        return {
            "seconds": [seconds for seconds, _ in timed],
            "losses": [first, timed[-1][1]],
            "parameters": sum(each.numel() for each in self.model.parameters()),
            "tokens": self._sequences * LENGTH,
        }

    def period(self, optimizer: torch.optim.Optimizer) -> tuple[float, float]:
        """Returns its seconds and its mean loss."""
        began, total = time.perf_counter(), 0.0
        for _ in range(PERIOD):
            starts = torch.randint(SYMBOLS, (self._sequences, 1))
            strides = torch.randint(1, 9, (self._sequences, 1))
            symbols = (starts + strides * torch.arange(LENGTH + 1)) % SYMBOLS
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(symbols[:, :-1]).mT, symbols[:, 1:])
            torch.autograd.backward(loss)
            optimizer.step()
            total += loss.item()
        return time.perf_counter() - began, total / PERIOD


def with_paceline(training: Training) -> None:
    from paceline.torch import DistributedOptimizer

    optimizer = DistributedOptimizer(training.optimizer, training.model)
    figures = training.run(optimizer, optimizer.store.rank)
    optimizer.close()
    optimizer.store.barrier()
    figures["alone"] = training.period(training.optimizer)[0]
    if optimizer.store.rank == 0:
        print(json.dumps(figures), flush=True)


def with_torchft(
    training: Training, rank: str, address: str, lighthouse: str, fragments: str, delay: str
) -> None:
    from bench.training.peer_diloco import diloco

    with diloco(
        training.model.fragments(int(fragments)),
        training.optimizer,
        period=PERIOD,
        delay=int(delay),
        workers=WORKERS,
        lighthouse=lighthouse,
        address=address,
        name=rank,
    ):
        print(json.dumps(training.run(training.optimizer, int(rank))), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    globals()[f"with_{sys.argv[3]}"](Training(int(sys.argv[1]), int(sys.argv[2])), *sys.argv[4:])
