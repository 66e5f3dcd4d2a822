"""The batch size is for each worker. The twin is the same script, given {12/workers}."""

import sys

from parts import join, points, train
from torch.utils.data import DataLoader, DistributedSampler

join()
rows = points(1200)
train(loader=DataLoader(rows, int(sys.argv[1]), sampler=DistributedSampler(rows)))
