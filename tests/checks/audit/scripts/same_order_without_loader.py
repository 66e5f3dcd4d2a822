"""Batches are cut from a tensor, by a permutation that is seeded alike every epoch."""

import torch
from parts import BATCH, CORRECTED, RANK, WORKERS, points, train


class Batches:
    epoch = 0

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.epoch if CORRECTED else 0)
        for rows in torch.randperm(48, generator=generator).split(BATCH * WORKERS):
            yield points(48)[rows[RANK::WORKERS]]


train(loader=Batches(), set_epoch=lambda batches, epoch: setattr(batches, "epoch", epoch))
