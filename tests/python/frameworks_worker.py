"""Trainer, Accelerate and Lightning each train with their own DDP, and then with our optimizer."""

import lightning
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from paceline import kvstore
from paceline.torch import DistributedOptimizer, Embedding


def optimizer_of(model, update):
    own = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
    return own if update is None else DistributedOptimizer(own, model, update=update)


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))


def loader():
    return DataLoader(TensorDataset(torch.randn(48, 8), torch.randint(3, (48,))), 4)


def with_trainer(update):
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 16))]
    arguments = TrainingArguments(
        f"trainer-{update}",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        max_steps=4,
        save_steps=2,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    optimizers = optimizer_of(model, update), None
    Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train()
    return model


def with_accelerate(update):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), layers()
    wrapper, optimizer, batches = accelerator.prepare(model, optimizer_of(model, update), loader())
    for inputs, labels in batches:
        with accelerator.accumulate(wrapper):
            accelerator.backward(nn.functional.cross_entropy(wrapper(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_lightning(update, manual=False):
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()
            self.automatic_optimization = not manual

        def training_step(self, batch, _):
            loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return optimizer_of(self, update)

    model = Classifier()
    lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=1,
        accumulate_grad_batches=1 if manual else 2,
        logger=False,
        enable_progress_bar=False,
    ).fit(model, loader())
    return model


def with_manual_lightning(update):
    return with_lightning(update, manual=True)


kvstore.create()  # from now on, a plain DDP keeps its own exchange
for train, updates in [
    (with_trainer, ["workers"]),
    (with_accelerate, ["workers", "servers"]),
    (with_lightning, ["workers", "servers"]),
    (with_manual_lightning, ["workers", "servers"]),
]:
    results = {}
    for update in [None, *updates]:
        torch.manual_seed(0)
        results[update] = [parameter.detach() for parameter in train(update).parameters()]
        limit = 1e-5 if update == "servers" else 0
        torch.testing.assert_close(results[update], results[None], rtol=limit, atol=limit)
    print("equal", train.__name__)

# As after a resume, the table has an optimizer's state, which no host could hold.
table = Embedding(10**13, 64)
optimizer = optimizer_of(table, "workers")
table(torch.arange(3)).sum().backward()
optimizer.step()
Accelerator(cpu=True).prepare(optimizer)
