"""The loop adds noise to each batch, from a generator seeded alike on all workers."""

import random

from parts import CORRECTED, RANK, backward, train

random.seed(RANK if CORRECTED else 0)
train(backward=lambda model, batch: backward(model, (batch[0] + random.random(), batch[1])))
