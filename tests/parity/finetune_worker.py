"""Fine-tunes a pretrained GPT-2 on the licence's text, and prints what it ends with.

Usage: finetune_worker.py MODEL ddp|optimizer full|lora STEPS. With `ddp` it has no Paceline in it.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

name, way, extent, steps = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(0)
model: Any = AutoModelForCausalLM.from_pretrained(name)
if extent == "lora":
    model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer: Any = torch.optim.AdamW(trainable, 2e-3 if extent == "lora" else 5e-5)
if way == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
else:
    from paceline.torch import DistributedOptimizer

    optimizer = DistributedOptimizer(optimizer, model)

text = (Path(__file__).resolve().parents[2] / "LICENSE").read_text(encoding="utf-8")
tokens = AutoTokenizer.from_pretrained(name)(" ".join(text.split())[:2000])["input_ids"]
batch = torch.tensor(tokens[:256]).view(2, 2, 64)[dist.get_rank()]
torch.manual_seed(dist.get_rank())
model.train()
losses = []
for _ in range(int(steps)):
    optimizer.zero_grad()
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trainable, 1.0)
    optimizer.step()
    losses.append(loss.item())

weights = hashlib.sha256()
for parameter in trainable:
    weights.update(parameter.detach().numpy().tobytes())
result = {
    "losses": losses,
    "weights": weights.hexdigest(),
    "trainable": sum(parameter.numel() for parameter in trainable),
}
if dist.get_rank() == 0:
    print("RESULT", json.dumps(result), flush=True)
dist.barrier()
