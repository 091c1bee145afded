"""One of the workers that train a torchvision network on random images, in several ways by turns.

Usage: torch_job.py RESULT_FILE NETWORK BATCH ROUNDS MODE..., where a MODE is
  plain              no exchange at all
  ddp                DistributedDataParallel over Gloo
  workers, servers   paceline.torch.DistributedOptimizer, with the update there. That on the
                     servers overlaps the next forward pass.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision

from paceline import kvstore
from paceline.torch import DistributedOptimizer

STEPS_IN_A_TURN = 2


class Training:
    def __init__(self, mode: str, network: str, batch: int) -> None:
        self.mode = mode
        self.model = torchvision.models.get_model(network)
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD(
            self.model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4, fused=True
        )
        if mode == "ddp":
            in_clear = vars(dist)["_broadcast_coalesced"]
            # Without that setting, every gradient is copied once more.
            self.model = torch.nn.parallel.DistributedDataParallel(
                self.model, gradient_as_bucket_view=True
            )
            # The launcher has had DDP's broadcast of buffers encrypted, which would slow the peer.
            vars(dist)["_broadcast_coalesced"] = in_clear
        elif mode != "plain":
            on_servers = mode == "servers"
            self.optimizer = DistributedOptimizer(
                self.optimizer,
                self.model,
                update="servers" if on_servers else "workers",
                overlap_forward=on_servers,
            )
        self.images = torch.randn(batch, 3, 224, 224)

    def step(self) -> dict[str, float]:
        """Returns its seconds, and those for which the computing thread had a core."""
        began, computed = time.perf_counter(), time.thread_time()
        self.optimizer.zero_grad()
        # New labels keep the gradients from shrinking to slow, denormal numbers.
        labels = torch.randint(1000, (len(self.images),))
        torch.nn.functional.cross_entropy(self.model(self.images), labels).backward()
        self.optimizer.step()
        return {"seconds": time.perf_counter() - began, "computing": time.thread_time() - computed}

    def turn(self, steps: int) -> list[dict[str, float]]:
        dist.barrier()
        if self.mode == "servers":
            # A step waits for what the one before left under way, so the first would be too short.
            self.step()
        timed = [self.step() for _ in range(steps)]
        if isinstance(self.optimizer, DistributedOptimizer):
            self.optimizer.synchronize()
        return timed


def main() -> None:
    result, network, batch, rounds, *modes = sys.argv[1:]
    torch.set_num_threads(1)
    kvstore.create(save_model=False)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    trainings = [Training(mode, network, int(batch)) for mode in modes]
    for training in trainings:
        training.turn(2 if training.mode == "ddp" else 1)  # DDP chooses its buckets in the second
    steps: dict[str, list[dict[str, float]]] = {mode: [] for mode in modes}
    for _ in range(int(rounds)):
        for training in trainings:
            steps[training.mode] += training.turn(STEPS_IN_A_TURN)
    if dist.get_rank() == 0:
        model_bytes = sum(parameter.nbytes for parameter in trainings[0].model.parameters())
        Path(result).write_text(json.dumps({**steps, "bytes": model_bytes}), encoding="utf-8")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
