"""The calls that wrote the stores in `stored/`, each with the format that its name says."""

import torch
from torch import nn

import pyhookext as hx

X = torch.arange(36.0).view(3, 4, 3) - 10
MASKED = [(X[:2], X[:2, :, 0] % 2 == 0), (X[2:, :3], torch.tensor([[0, 1, 1]]))]
RAGGED = [X[:2], X[2:, :3], X[:2, :2] * 1000]


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))

    def forward(self, x):
        return x * self.weight, self.weight.repeat(3)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = Scale()

    def forward(self, x):
        return self.scale(self.scale(x)[0])


def masked(folder):
    """Rows of tokens. The stored run broke off after one batch."""
    return hx.collect(nn.Sequential(nn.ReLU()), MASKED, "0", folder, mask=1)


def ragged(folder):
    """Rows of several shapes, two calls, a tensor that is left out, and a cast that overflows."""
    return hx.collect(Twice(), RAGGED, "scale", folder, dtype=torch.float16)


def of_rank(folder, rank):
    """One of two ranks, with inputs, outputs and ids, and without channels."""
    batches = [(X[:, token], torch.arange(3) * 10 + token) for token in (rank, rank + 2)]
    options = {"at": ("input", "output"), "ids": 1, "channel_dim": None, "shard_bytes": 1}
    return hx.collect(nn.ReLU(), batches, "", folder, **options)
