"""A small transformer learns to continue a text, byte by byte.

    paceline launch -n 2 python examples/transformer.py --text FILE

The lines that differ from a script for one process are marked.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import paceline.torch
from paceline import kvstore


class Block(nn.Module):
    """Causal attention and a feed-forward layer, each after a layer norm."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        # A bias on the keys would have no gradient but rounding errors, which Adam magnifies.
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


class Transformer(nn.Module):
    """Maps tokens [batch, time] to logits [batch, time, vocabulary] for the next ones."""

    def __init__(
        self,
        vocabulary: int = 256,
        width: int = 64,
        heads: int = 4,
        layers: int = 2,
        context: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))


def loss_on(model: Transformer, text: torch.Tensor, options: argparse.Namespace) -> torch.Tensor:
    """On a batch of passages from random places."""
    starts = torch.randint(len(text) - options.context, (options.batch_size, 1))
    passages = text[starts + torch.arange(options.context + 1)].long()
    if model.head.weight.is_cuda:  # a copy from pageable memory would wait for the GPU
        passages = passages.pin_memory().to(model.head.weight.device, non_blocking=True)
    return functional.cross_entropy(model(passages[:, :-1]).mT, passages[:, 1:])


def continue_text(model: Transformer, start: torch.Tensor, context: int, length: int) -> str:
    """Always takes the likeliest byte."""
    tokens = start.long().to(model.head.weight.device)
    while len(tokens) < length:
        tokens = torch.cat([tokens, model(tokens[None, -context:])[0, -1:].argmax(1)])
    return bytes(tokens.tolist()).decode(errors="replace")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small transformer on a text.")
    parser.add_argument("--text", type=Path, required=True, help="its last tenth validates")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=16, help="per worker")
    parser.add_argument("--context", type=int, default=64, help="bytes")
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--update", choices=["workers", "servers"], default="servers")
    options = parser.parse_args()
    least = 10 * (options.context + 1)
    if not options.text.is_file() or options.text.stat().st_size < least:
        parser.error(f"{options.text} must be a file of at least {least} bytes")
    return options


def main() -> None:
    options = parse_options()
    store = kvstore.create()  # Paceline: joins the job, if there is one
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # With more workers on this host than GPUs, they share them.
        device = torch.device("cuda", store.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.manual_seed(store.rank)  # Paceline: each worker draws its own passages
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    training, validation = text.tensor_split([len(text) - len(text) // 10])
    model = Transformer(context=options.context).to(device)

    adamw = torch.optim.AdamW(model.parameters(), options.lr)
    optimizer = paceline.torch.DistributedOptimizer(  # Paceline
        adamw, model, update=options.update, overlap_forward=options.update == "servers"
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in range(options.steps):
        optimizer.zero_grad()
        loss = loss_on(model, training, options)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.record(loss=loss)  # Paceline, optional: this and end_epoch feed the job's log

    model.eval()
    with torch.no_grad():
        optimizer.end_epoch(options.batch_size, loss=loss_on(model, validation, options))
        if store.rank == 0:
            print(continue_text(model, text[: options.context], options.context, 200))


if __name__ == "__main__":
    main()
