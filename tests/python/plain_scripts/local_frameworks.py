"""Trainer and Lightning under --local-steps: the collectives of their steps, and their weights."""

import os
import sys

import lightning
import torch
from result import collectives, digest, tell
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

STEPS = 11


class Counter(TrainerCallback):
    def on_step_end(self, *_, **__):
        counts.append(collectives())


class Classifier(lightning.LightningModule):
    def __init__(self, is_automatic):
        super().__init__()
        self.automatic_optimization = is_automatic
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))

    def training_step(self, batch, _):
        counts.append(collectives())
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def tell_of(name, model, first):
    weights = digest(model.parameters())
    tell(name, weights=weights, has_moved=weights != first, collectives=counts[-1] - counts[0])
    counts.clear()


counts = []
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2))
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16 * STEPS, 16))]
arguments = TrainingArguments(
    f"{sys.argv[1]}/trainer",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_steps=STEPS,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
first = digest(model.parameters())
Trainer(model, arguments, train_dataset=data, callbacks=[Counter()]).train()
tell_of("Trainer", model, first)

for is_automatic in (True, False):
    data = TensorDataset(torch.randn(8 * STEPS, 8), torch.randint(3, (8 * STEPS,)))
    first = digest((model := Classifier(is_automatic)).parameters())
    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(model, DataLoader(data, 4))
    tell_of(f"Lightning, {'automatic' if is_automatic else 'manual'}", model, first)
