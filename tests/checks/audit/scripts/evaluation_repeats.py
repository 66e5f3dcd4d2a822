"""DistributedSampler pads the evaluation, which is long enough for the audit to shorten."""

from parts import CORRECTED, own_evaluation_rows, points, share_of, train

train(evaluation_loader=own_evaluation_rows(1001) if CORRECTED else share_of(points(1001, seed=1)))
