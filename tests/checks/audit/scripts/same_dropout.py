"""torch is seeded alike on all workers."""

from parts import CORRECTED, RANK, train

train(seed=RANK if CORRECTED else 0)
