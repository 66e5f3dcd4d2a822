"""Gradients are averaged by hand, but each worker builds its own random model."""

import torch.distributed as dist
from parts import CORRECTED, average_gradients, backward, join, network, train

join()
model = network(seed=dist.get_rank() + 7 * dist.get_world_size())
if CORRECTED:
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
train(model, backward=lambda model, batch: (backward(model, batch), average_gradients(model)))
