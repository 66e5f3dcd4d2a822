"""Each worker shuffles all the rows by itself. They are augmented, so no two inputs are equal."""

import random

from parts import BATCH, CORRECTED, Noisy, share_of, train
from torch.utils.data import DataLoader

rows = Noisy(random.random)
if CORRECTED:
    train(loader=share_of(rows))
else:
    train(loader=DataLoader(rows, BATCH, shuffle=True), set_epoch=lambda loader, epoch: None)
