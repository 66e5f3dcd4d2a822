import torch
from torch import nn

STRENGTH = 1.0


class ToyBlock(nn.Module):
    """Each token sees the mean of those up to it."""

    def __init__(self, config):
        super().__init__()
        self.mix = nn.Linear(config.hidden_size, config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, states):
        counts = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
        return states + STRENGTH * self.drop(self.out(self.mix(states.cumsum(1) / counts).tanh()))
