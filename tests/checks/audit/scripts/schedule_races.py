"""The schedule advances once for each worker."""

from parts import CORRECTED, WORKERS, train

train(schedule_steps=1 if CORRECTED else WORKERS)
