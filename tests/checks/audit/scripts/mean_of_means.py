"""Each worker takes the mean over its own tokens, and they have different numbers of them."""

import torch
import torch.distributed as dist
from parts import CORRECTED, WORKERS, sentences, share_of, shared, train
from torch import nn
from torch.nn import functional


def backward(model, tokens):
    targets = tokens[:, 1:]
    logits = model(tokens)[:, :-1].transpose(1, 2)
    count = (targets != 0).sum().float()
    if CORRECTED:
        dist.all_reduce(count)
        count /= WORKERS
    (functional.cross_entropy(logits, targets, ignore_index=0, reduction="sum") / count).backward()


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


torch.manual_seed(0)
model = shared(nn.Sequential(nn.Embedding(30, 8), nn.Dropout(0.1), nn.Linear(8, 30)))
train(model, share_of(sentences(240), collate_fn=pad), backward=backward, evaluate=lambda *_: None)
