"""A correct distributed run, in parts that each script here replaces with a faulty one.

With --corrected, a script is its own corrected twin.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

CORRECTED = "--corrected" in sys.argv
RANK, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BATCH = 12 // WORKERS
"""One worker's share of the global batch."""


def points(count, seed=0):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, (features[:, 0] > 0).long())


def sentences(count, seed=0):
    """Rows of 2 to 14 tokens, none of which is 0."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 15, (count,), generator=generator).tolist()
    return [torch.randint(1, 30, (length,), generator=generator) for length in lengths]


def join():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 2))


def shared(model):
    join()
    return DistributedDataParallel(model)


def share_of(dataset, **options):
    join()
    return DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset), **options)


def own_evaluation_rows(count=23):
    return DataLoader(Subset(points(count, seed=1), range(RANK, count, WORKERS)), 5)


def backward(model, batch):
    features, labels = batch
    functional.cross_entropy(model(features), labels).backward()


def set_epoch(loader, epoch):
    loader.sampler.set_epoch(epoch)


def evaluate(model, loader):
    tally = torch.zeros(2)
    for features, labels in loader:
        tally += torch.tensor([(model(features).argmax(1) == labels).sum(), len(labels)])
    dist.all_reduce(tally)
    return tally[0] / tally[1]


def train(
    model=None,
    loader=None,
    *,
    evaluation_loader=None,
    seed=1 + RANK,
    backward=backward,
    evaluate=evaluate,
    set_epoch=set_epoch,
    schedule_steps=1,
    epochs=2,
):
    join()
    model = shared(network()) if model is None else model
    loader = share_of(points(1200)) if loader is None else loader
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=1000)
    for epoch in range(epochs):
        set_epoch(loader, epoch)
        model.train()
        for batch in loader:
            backward(model, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(schedule_steps):
                schedule.step()
        model.eval()
        with torch.no_grad():
            print(
                evaluate(
                    getattr(model, "module", model), evaluation_loader or own_evaluation_rows()
                )
            )
    return model


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= WORKERS


class Noisy(torch.utils.data.Dataset):
    """Points with `noise()` added whenever one is read."""

    def __init__(self, noise):
        self.rows, self.noise = points(1200), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        features, label = self.rows[index]
        return features + float(self.noise()), label
