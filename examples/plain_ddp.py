"""An ordinary DistributedDataParallel script, with nothing of Paceline's in it.

    torchrun --nproc-per-node 2 plain_ddp.py
    paceline run --nproc-per-node 2 plain_ddp.py
    paceline launch -n 2 python plain_ddp.py

It learns to tell which of ten random directions a point leans to, and resumes from --checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path, help="a file that all hosts can read")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    points = torch.randn(8192, 64)
    data = TensorDataset(points, (points @ torch.randn(64, 10)).argmax(1))
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, batch_size=128, sampler=sampler)

    layers = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 10))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    first_epoch = 0
    if options.checkpoint and options.checkpoint.exists():
        state = torch.load(options.checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epochs"]

    for epoch in range(first_epoch, options.epochs):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
            if options.checkpoint:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                unfinished = options.checkpoint.with_suffix(".tmp")
                torch.save({**state, "epochs": epoch + 1}, unfinished)
                unfinished.replace(options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
