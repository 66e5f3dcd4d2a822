"""Gradients are summed over the workers, and never divided. The model has BatchNorm."""

import torch.distributed as dist
from parts import CORRECTED, WORKERS, backward, network, train
from torch import nn


def backward_and_share(model, batch):
    backward(model, batch)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= WORKERS if CORRECTED else 1


train(network().insert(1, nn.BatchNorm1d(16)), backward=backward_and_share)
