"""FSDP, in its version 1 or 2, as the second argument says."""

import sys

import torch
import torch.distributed as dist
from result import digest, tell
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

if not dist.is_initialized():
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
if sys.argv[2] == "1":
    model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
else:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model):
        fsdp.fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed(dist.get_rank())
for batch in DataLoader(torch.randn(32, 8), 4):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
tell(f"FSDP {sys.argv[2]}", weights=digest(model.parameters()), steps=8)
