"""Small models with a place for a fault."""

import copy
import math
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import pyhookext as hx
from tests.support import Apply

BATCH = 12


class Net(nn.Module):
    """`between` is functional code between two layers."""

    def __init__(self, between=lambda x: x, middle=None):
        super().__init__()
        self.fc1, self.middle = nn.Linear(8, 16), middle or nn.Tanh()
        self.block = Apply(between)
        self.fc2 = nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(self.block(self.middle(self.fc1(x))))


def batch(spoilt=None, value=math.nan):
    x = torch.randn(BATCH, 8)
    y = x[:, :4] + 0.1 * torch.randn(BATCH, 4)
    if spoilt is not None:
        x[spoilt] *= value
    return x, y


def watched(model, kind=torch.optim.Adam, **options):
    optimizer = kind(model.parameters(), lr=0.003)
    return optimizer, hx.watch(model, optimizer=optimizer, **{"every": 50, **options})


def train(model, optimizer, batches):
    """Returns what was warned of."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for x, y in batches:
            optimizer.zero_grad()
            F.mse_loss(model(x).float(), y).backward()
            optimizer.step()
    return [str(each.message) for each in told if each.category is hx.Notice]


def sound(count):
    return [batch() for _ in range(count)]


def everything(model, optimizer):
    gradients = [each.grad for each in model.parameters()]
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], gradients])


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
