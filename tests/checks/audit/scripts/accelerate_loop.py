"""Accelerate, with accumulation. Its faults are named by the first argument."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from parts import BATCH, CORRECTED, network, points
from torch.nn import functional
from torch.utils.data import DataLoader

fault = None if CORRECTED else sys.argv[1]
accelerator = Accelerator(gradient_accumulation_steps=2)
model = network()
set_seed(0, device_specific=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
loaders = DataLoader(points(1200), BATCH, shuffle=True), DataLoader(points(23, seed=1), 5)
model, optimizer, loader, evaluation = accelerator.prepare(model, optimizer, *loaders)
if fault == "schedule":
    schedule = accelerator.prepare(schedule)
gather = accelerator.gather if fault == "gather" else accelerator.gather_for_metrics

for _ in range(3):
    model.train()
    for features, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(functional.cross_entropy(model(features), labels))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients:
                schedule.step()
    model.eval()
    with torch.no_grad():
        right = [gather(model(features).argmax(1) == labels) for features, labels in evaluation]
    accelerator.print(torch.cat(right).float().mean())
