"""What DDP scripts do between their steps. It is run with --local-steps 4, on two ranks."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from result import collectives, digest, tell
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), Path(sys.argv[1])
torch.manual_seed(rank)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))
        self.unused = nn.Linear(4, 4)

    def forward(self, inputs):
        return self.layers(inputs)


def loss_of(model):
    inputs = torch.randn(16, 4)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def refusal(attempt):
    try:
        attempt(DistributedDataParallel(nn.Linear(4, 1)))
    except ValueError as error:
        return str(error)


def with_hook(model):
    model.register_comm_hook(None, lambda _, bucket: None)
    loss_of(model)


def with_join(model):
    Join([model])
    loss_of(model)


def with_zero(model):
    ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step()


def train(steps, after_step=lambda: None):
    """With two passes a step. Rank 1 overflows in the first step of each call."""
    for step in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            factor = float("inf") if (rank, step) == (1, 0) else 1
            scaler.scale(factor * loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
        after_step()


def state():
    """Without a call that Paceline would notice."""
    return digest([*model.parameters(), *model.buffers()])


model = DistributedDataParallel(Network(), find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), 0.02)
scaler = torch.amp.GradScaler("cpu", 64.0)
before = collectives()
train(10)
tell("training", weights=state(), collectives=collectives() - before)

model.eval()
tell("all evaluate", weights=state())
model.train()

train(3)
if rank == 0:
    torch.save(model.module.state_dict(), folder / "alone.pt")
dist.barrier()
saved = torch.load(folder / "alone.pt")
tell(
    "one saves at a barrier",
    weights=state(),
    saved=digest([saved["layers.0.weight"]]),
    own=digest([model.module.layers[0].weight]),
)

train(3)
if rank == 0:
    torch.save({"model": model.module.state_dict()}, folder / "own.pt")
tell("one saves while the other trains", weights=state())
train(6, lambda: model.state_dict())  # as for an average of the weights
tell("a habit", weights=state())

for saves in (True, True, True, True, False, True):
    train(2)
    if rank == 0 and saves:
        torch.save(model.module.state_dict(), folder / "often.pt")
    dist.barrier()
    saved = torch.load(folder / "often.pt")
    is_saved = torch.equal(saved["layers.0.weight"], model.module.layers[0].weight)
    tell("one saves often" if saves else "a frequent barrier", weights=state(), is_saved=is_saved)

train(3)
if rank == 0:
    for parameter in model.parameters():
        parameter.data.mul_(0.99)  # as an average of the weights is copied in
    swapped = digest(model.parameters())
    model.module.state_dict()
    tell("one swaps and saves", is_kept=digest(model.parameters()) == swapped)
dist.barrier()

train(1)
if rank == 0:
    model.module.state_dict()  # it gives up, since the other waits in the broadcast
dist.broadcast(torch.zeros(1), 0)
model.module.load_state_dict({}, strict=False)
tell("all load after one has saved", weights=state())

tell("refusals", texts=[refusal(each) for each in (with_hook, with_join, with_zero)])
train(22)
if rank == 0:
    torch.save(model.module.state_dict(), folder / "last.pt")
    with torch.no_grad():
        tell("end", loss=float(loss_of(model.module.eval())))
