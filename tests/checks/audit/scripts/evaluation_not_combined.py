"""Each worker reports the accuracy of its own share."""

import torch
from parts import CORRECTED, evaluate, train


def own_accuracy(model, loader):
    return torch.cat([model(x).argmax(1) == labels for x, labels in loader]).float().mean()


train(evaluate=evaluate if CORRECTED else own_accuracy)
