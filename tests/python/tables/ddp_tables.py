"""Trains the twins' model under DDP with a plain optimizer, as an unchanged script does."""

import sys

import table_twins as twins
import torch
import torch.distributed as dist
import uneven_passes
from torch.nn.parallel import DistributedDataParallel

import paceline.torch

dist.init_process_group("gloo")
rank, workers = dist.get_rank(), dist.get_world_size()
model = twins.Model()
if rank > 0:  # DDP gives it the first rank's rows
    model.singles["sgd"].load_state_dict({"weight": torch.ones(twins.ROWS, twins.WIDTH)})
    model.bags["sgd"].load_state_dict({"weight": torch.ones(2, twins.WIDTH)})
wrapper = DistributedDataParallel(model, find_unused_parameters=True)
optimizer = twins.make_optimizer(wrapper.parameters())
scheduler = twins.make_scheduler(optimizer)
batches = twins.batches(twins.STEPS * twins.BATCH, rank, workers) * twins.EPOCHS
if rank == 1:  # alone, before any worker has joined the job
    with torch.no_grad():
        assert torch.equal(model(batches[0]), twins.Model(plain=True)(batches[0]))
    model.eval()(batches[0])
    model.train()
dist.barrier()
for batch, following in zip(batches, batches[1:] + batches[:1], strict=True):
    optimizer.zero_grad()
    paceline.torch.prefetch(model.look_ups(following))
    wrapper(batch).backward()
    optimizer.step()
    scheduler.step()
torch.save(model.state_dict(), f"final-{rank}.pt")

# A second model, which has nothing but a table. Each worker begins with a seed of its own.
torch.manual_seed(rank)
table = paceline.torch.Embedding(None, 2, optimizer="sgd", lr=1)
wrapper, optimizer = DistributedDataParallel(table), torch.optim.SGD(table.parameters())
ids = torch.arange(workers)
first = wrapper(ids)
first[rank].sum().backward()
optimizer.step()
with torch.no_grad():
    torch.testing.assert_close(table(ids), first - 1 / workers)
dist.all_reduce(highest := first.detach().clone(), dist.ReduceOp.MAX)
assert torch.equal(highest, first)

kept = table.state_dict()
if rank == 0:
    try:
        table.load_state_dict({"weight": torch.ones(1, 2)})
    except paceline.UsageError as error:
        print(error)
dist.barrier()
torch.testing.assert_close(table.state_dict(), kept)
table.load_state_dict(kept)

# One table is drawn from each rank's own seed, and only rank 0 loads the other.
pair = torch.nn.ModuleList(paceline.torch.Embedding(rows, 2) for rows in (3, None))
if rank == 0:
    pair[1].load_state_dict(kept)
dist.broadcast_object_list(of_first := [pair.state_dict()])
torch.testing.assert_close(DistributedDataParallel(pair).module.state_dict(), of_first[0])
dist.destroy_process_group()

if "uneven" in sys.argv:
    uneven_passes.train_in_every_way()
