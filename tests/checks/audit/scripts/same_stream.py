"""A stream that is not split between the workers."""

import random

from parts import BATCH, CORRECTED, RANK, WORKERS, points, train
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        rows = list(points(240))
        random.Random(self.epoch).shuffle(rows)
        return iter(rows[RANK::WORKERS] if CORRECTED else rows)


def set_epoch(loader, epoch):
    loader.dataset.epoch = epoch


train(loader=DataLoader(Stream(), BATCH), set_epoch=set_epoch)
