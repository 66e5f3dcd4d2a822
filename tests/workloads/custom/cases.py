"""A small model with data and a loss, and a plain PyTorch loop to compare runs of them with."""

import json
import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from isotrain.engine.order import RowOrder

VOCABULARY = 7
RECIPE = {
    "global_batch_size": 5,
    "epochs": 2,
    "optimizer": "sgd",
    "learning_rate": 0.3,
    "lr_scheduler": "constant",
    "max_grad_norm": 0,
}


class Tagger(nn.Module):
    """With blocks to shard, a tied weight, a frozen one, one that is never used, and a buffer."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 5)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.blocks[0].bias.requires_grad_(False)
        self.dropout = nn.Dropout(dropout)
        self.unused = nn.Linear(2, 1)
        self.head = nn.Linear(5, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(5))

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.offset
        for block in self.blocks:
            hidden = self.dropout(block(hidden).tanh())
        return self.head(hidden)


def fixed_tagger():
    """The same weights whatever isotrain seeds, so that the reference can start from them."""
    torch.manual_seed(5)
    return Tagger()


def sequences(count):
    """Rows of 1 to 40 targets."""
    generator = torch.Generator().manual_seed(count)
    lengths = [(1, 40, 3, 17, 2)[row % 5] for row in range(count)]
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


def tagging_loss(model, batch):
    real = batch >= 0
    logits, labels = model(batch.clamp(min=0))[real], (batch[real] + 1) % VOCABULARY
    total = F.cross_entropy(logits, labels, reduction="sum")
    return total, real.sum(), {"accuracy": (logits.argmax(-1) == labels).sum()}


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3)


def reference(model, rows, *, loss=tagging_loss, collate=pad, optimizer=sgd, clip=None, steps=6):
    """One forward pass a step over the whole batch. Only the row order is isotrain's."""
    optimizer, order, log = optimizer(model), RowOrder(len(rows), 5, seed=0), []
    for step in range(1, steps + 1):
        total, count, *terms = loss(model, collate([rows[row] for row in order.rows_of(step)]))
        optimizer.zero_grad()
        (total / count).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        sums = {"loss": total.detach(), **dict(*terms)}
        log.append({k: float(v / count) for k, v in sums.items()} | {"grad_norm": float(norm)})
    return log


class Draws:
    """Each row is its number and one draw from each global generator."""

    def __len__(self):
        return 9

    def __getitem__(self, row):
        draws = [random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()]
        return torch.tensor([row, *draws], dtype=torch.float64)


def recording_loss(folder):
    def loss(model, batch):
        with Path(folder, f"rank-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in batch.tolist())
        return model(batch[:, 1:].float()).square().sum(), len(batch)

    return loss


class Masked:
    """Sequences of which a random share of the tokens is replaced at each reading."""

    def __init__(self, count):
        self.rows = sequences(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        tokens = self.rows[row]
        hidden = torch.rand(len(tokens)) < random.random()
        return tokens.masked_fill(hidden, np.random.randint(VOCABULARY))
