"""The loop calls the model inside the wrapper, so gradients are never shared."""

from parts import CORRECTED, backward, train

train(backward=lambda model, batch: backward(model if CORRECTED else model.module, batch))
