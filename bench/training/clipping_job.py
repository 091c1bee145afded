"""One of the workers that train a GPT with AdamW and clipping, in several ways by turns.

Usage: clipping_job.py RESULT_FILE WIDTH ROUNDS MODE..., where a MODE is
  plain      no exchange at all
  ddp:N      DistributedDataParallel over Gloo with buckets of N MiB, and clip_grad_norm_
  exact      the same with the norm in float64; that of clip_grad_norm_ on a CPU can be 0.1% off
  servers    paceline.torch.DistributedOptimizer with max_grad_norm, the update on the servers, and
             overlap with the next forward pass
All modes start from the same weights and see the same batches.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from paceline import kvstore
from paceline.torch import DistributedOptimizer

MAX_NORM = 0.5
LAYERS, SEQUENCES, LENGTH = 6, 4, 128
WORDS_PER_WIDTH = 32  # which gives the tied embedding 31% of the weights, as in GPT-2
STEPS_IN_A_TURN = 3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mixer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.into_heads, self.from_heads = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        head_size = min(states.shape[-1], 64)
        heads = self.into_heads(self.attention_norm(states)).unflatten(-1, (3, -1, head_size))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.from_heads(attended.transpose(1, 2).flatten(2))
        widened = functional.gelu(self.widen(self.mixer_norm(states)))
        mixed: torch.Tensor = states + self.narrow(widened)
        return mixed


class Gpt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS_PER_WIDTH * width, width)
        self.places = nn.Embedding(LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)), nn.LayerNorm(width))
        self.head = nn.Linear(width, self.words.num_embeddings, bias=False)
        self.head.weight = self.words.weight
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        states = self.words(words) + self.places(torch.arange(words.shape[1]))
        scores: torch.Tensor = self.head(self.blocks(states))
        return scores


class Training:
    def __init__(self, mode: str, width: int) -> None:
        self.mode = mode
        torch.manual_seed(0)
        self.model: nn.Module = Gpt(width)
        groups: list[dict[str, Any]] = [
            {"params": [each for each in self.model.parameters() if each.dim() == 2]},
            {
                "params": [each for each in self.model.parameters() if each.dim() < 2],
                "weight_decay": 0,
            },
        ]
        self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            groups, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True
        )
        if mode.startswith("ddp:"):
            self.model = nn.parallel.DistributedDataParallel(
                self.model, gradient_as_bucket_view=True, bucket_cap_mb=int(mode[4:])
            )
        elif mode == "exact":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        elif mode == "servers":
            self.optimizer = DistributedOptimizer(
                self.optimizer,
                self.model,
                update="servers",
                overlap_forward=True,
                max_grad_norm=MAX_NORM,
            )
        # Zipf's law, which the model can learn.
        self.frequencies = 1 / torch.arange(1, WORDS_PER_WIDTH * width + 1)
        self.generator = torch.Generator().manual_seed(dist.get_rank())
        self.record: dict[str, list[float]] = {"seconds": [], "losses": [], "norms": []}

    def step(self) -> float:
        """Returns its seconds."""
        began = time.perf_counter()
        count = SEQUENCES * (LENGTH + 1)
        text = torch.multinomial(self.frequencies, count, True, generator=self.generator)
        text = text.view(SEQUENCES, -1)
        self.optimizer.zero_grad()
        scores = self.model(text[:, :-1])
        loss = functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        if isinstance(self.optimizer, DistributedOptimizer):
            self.optimizer.step()
            norm = self.optimizer.grad_norm
        elif self.mode == "exact":
            gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
            norm = torch.stack([each.double().square().sum() for each in gradients]).sum().sqrt()
            nn.utils.clip_grads_with_norm_(self.model.parameters(), MAX_NORM, norm.float())
            self.optimizer.step()
        else:
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM, foreach=True)
            self.optimizer.step()
        assert norm is not None
        self.record["losses"].append(loss.item())
        self.record["norms"].append(norm.item())
        return time.perf_counter() - began

    def turn(self, timed_steps: int) -> None:
        dist.barrier()
        # A step may wait for what the one before left under way, so the first would be too short.
        self.step()
        self.record["seconds"] += [self.step() for _ in range(timed_steps)]
        if isinstance(self.optimizer, DistributedOptimizer):
            self.optimizer.synchronize()


def main() -> None:
    result, width, rounds, *modes = sys.argv[1:]
    torch.set_num_threads(1)
    kvstore.create(save_model=False)
    dist.init_process_group("gloo")
    trainings = {mode: Training(mode, int(width)) for mode in modes}
    for timed_steps in [0, *[STEPS_IN_A_TURN] * int(rounds)]:
        for training in trainings.values():
            training.turn(timed_steps)
    if dist.get_rank() == 0:
        found: dict[str, Any] = {mode: training.record for mode, training in trainings.items()}
        found["bytes"] = sum(each.nbytes for each in trainings[modes[0]].model.parameters())
        found["max_norm"] = MAX_NORM
        Path(result).write_text(json.dumps(found), encoding="utf-8")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
