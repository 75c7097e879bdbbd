"""A small residual network, and twins of it."""

import copy

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()
        self.drop, self.down = nn.Dropout(0.2), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.drop(self.act(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, depth=3, width=32):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.blocks(x))


def twins(depth=3):
    """A reference, a candidate that equals it, and an input."""
    reference = Net(depth).eval()
    return reference, copy.deepcopy(reference), torch.randn(4, 6, 32)


def transpose(layer):
    layer.weight.data = layer.weight.data.T.contiguous()


def words(result):
    """The printed result on one line."""
    return " ".join(str(result).split())
