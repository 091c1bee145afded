"""A worker of check_diloco.py: FOLDER RULE WORKERS, and under torchft also LIGHTHOUSE RANK.

torchft's worker 0 leaves its weights in FOLDER, and Paceline's compares its own with them.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

PERIOD, PERIODS = 5, 4


def make_model() -> nn.Module:
    """No biases: the gradient of attention's key bias is all rounding, which Adam scales up."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True, bias=False)
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, rank: int) -> torch.Tensor:
    torch.manual_seed(1 + rank)
    for _ in range(PERIOD * PERIODS):
        symbols = torch.randint(50, (8, 12))
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(symbols).mT, symbols.roll(1, 1)))
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def main(folder: str, rule: str, workers: str, lighthouse: str = "", rank: str = "") -> None:
    model, theirs = make_model(), Path(folder, "torchft.pt")
    first = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = getattr(torch.optim, rule)(model.parameters(), 0.1 if rule == "SGD" else 1e-3)
    if lighthouse:
        from bench.training.peer_diloco import diloco

        with diloco(
            [model],
            optimizer,
            period=PERIOD,
            delay=0,
            workers=int(workers),
            lighthouse=lighthouse,
            address="127.0.0.1",
            name=rank,
        ):
            weights = train(model, optimizer, int(rank))
        if rank == "0":
            torch.save(weights, theirs)
        return

    from paceline.torch import DistributedOptimizer, LocalSteps

    steps = LocalSteps(PERIOD, streams=False, outer_lr=0.7, outer_momentum=0.9)
    optimizer = DistributedOptimizer(optimizer, model, local_steps=steps)
    weights = train(model, optimizer, optimizer.store.rank)
    if optimizer.store.rank == 0:
        gap, moved = (float((weights - each).abs().max()) for each in (torch.load(theirs), first))
        print(json.dumps({"gap": gap, "moved": moved}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
