"""The evaluation is cut down to a multiple of the worker count."""

from parts import CORRECTED, WORKERS, own_evaluation_rows, train

train(evaluation_loader=own_evaluation_rows(23 if CORRECTED else 23 // WORKERS * WORKERS))
