"""One worker trains the examples' transformer on the text of Debian's `fortunes`.

Arguments: RESULT_FILE SEED STEPS LEARNING_RATE. The launcher's options choose the mode. Worker 0
writes the validation loss. A seed fixes the first weights, and the passages of each rank and step.
"""

import sys
from pathlib import Path

import torch
from torch.nn import functional

import paceline.torch
from paceline import kvstore
from transformer import Transformer

FORTUNES = Path("/usr/share/games/fortunes")
CONTEXT = 32
BATCH = 16
VALIDATION_PASSAGES = 4096


def read_passages() -> torch.Tensor:
    """All of the text, in a mixed order that is always the same."""
    text = b"".join(file.read_bytes() for file in sorted(FORTUNES.iterdir()) if not file.suffix)
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    passages = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]


def loss_on(model: Transformer, passages: torch.Tensor) -> torch.Tensor:
    logits = model(passages[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten())


def main() -> None:
    result, seed, steps, rate = Path(sys.argv[1]), *map(int, sys.argv[2:4]), float(sys.argv[4])
    store = kvstore.create()
    validation, training = read_passages().tensor_split([VALIDATION_PASSAGES])
    torch.manual_seed(seed)
    model = Transformer(context=CONTEXT)
    adamw = torch.optim.AdamW(model.parameters(), rate, fused=True)
    optimizer = paceline.torch.DistributedOptimizer(adamw, model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    torch.manual_seed(1000 * seed + store.rank)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_on(model, training[torch.randint(len(training), (BATCH,))]).backward()
        optimizer.step()
        schedule.step()
    optimizer.synchronize()
    if store.rank == 0:
        with torch.no_grad():
            result.write_text(str(loss_on(model, validation).item()), encoding="utf-8")


if __name__ == "__main__":
    main()
