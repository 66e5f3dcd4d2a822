"""The sampler is never told the epoch."""

from parts import CORRECTED, train

train(set_epoch=lambda loader, epoch: loader.sampler.set_epoch(epoch if CORRECTED else 0))
