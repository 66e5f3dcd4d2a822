"""NumPy is seeded alike on all workers, and augments their rows."""

import numpy as np
from parts import CORRECTED, RANK, Noisy, share_of, train

np.random.seed(RANK if CORRECTED else 0)
train(loader=share_of(Noisy(np.random.rand)))
