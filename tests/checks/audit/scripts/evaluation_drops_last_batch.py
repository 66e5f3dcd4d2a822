"""Every worker evaluates everything but the last short batch."""

from parts import CORRECTED, points, train
from torch.utils.data import DataLoader

train(evaluation_loader=DataLoader(points(23, seed=1), 5, drop_last=not CORRECTED))
