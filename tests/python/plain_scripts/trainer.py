"""Hugging Face's Trainer, with clipping and accumulation: 4 steps, and 4 more from a checkpoint."""

import sys

import torch
from result import digest, tell
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class StopHalfway(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 4


def train(callbacks, resume):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (128, 16))]
    arguments = TrainingArguments(
        f"{sys.argv[1]}/trainer",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        learning_rate=1e-2,
        max_steps=8,
        save_steps=4,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
    return model


train([StopHalfway()], resume=False)
tell("Trainer", weights=digest(train([], resume=True).parameters()), steps=8, samples=8 * 8)
