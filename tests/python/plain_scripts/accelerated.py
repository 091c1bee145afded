"""A loop on Accelerate, with accumulation, clipping, a schedule and an evaluation."""

import torch
from accelerate import Accelerator
from result import digest, tell
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
loader = DataLoader(TensorDataset(torch.randn(48, 8), torch.randint(3, (48,))), 4, shuffle=True)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

for _ in range(2):
    model.train()
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        for inputs, _ in loader:
            accelerator.gather_for_metrics(model(inputs))

tell("Accelerate", weights=digest(model.parameters()), steps=6, samples=48)
