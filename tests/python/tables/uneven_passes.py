"""Under a GradScaler, worker 1's passes reach only the table. It is part of a job of two."""

import torch
from torch import nn

from paceline.torch import DistributedOptimizer, Embedding


def train(**options) -> None:
    model = nn.ParameterDict({"bias": torch.zeros(1).requires_grad_()})
    model.rows = Embedding(2, 1, init="zeros", optimizer="sgd", lr=1)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model, **options)
    rank, scaler = optimizer.store.rank, torch.amp.GradScaler("cpu", 64)
    for of_rows, of_bias in ((1, 1), (1, torch.inf), (torch.inf if rank else 1, 1), (1, 1)):
        optimizer.zero_grad()
        loss = model.rows(torch.tensor(rank)) * of_rows
        scaler.scale(loss if rank else loss + model["bias"] * of_bias).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 16 and model["bias"] == -1
    assert model.rows.state_dict()["weight"].tolist() == [[-1], [-1]]
    optimizer.close()


def train_in_every_way() -> None:
    train(update="workers")
    train(update="servers")
    train(update="servers", local_gradients=True)
