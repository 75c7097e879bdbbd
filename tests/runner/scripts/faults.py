"""Runs that go wrong, one after another, and then a crash."""

import copy
import warnings

import torch
from torch import nn

warnings.simplefilter("error")


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.fc2(self.fc1(x) * x[:, :1].sqrt())


class Unlucky(Root):
    pass


def train(model, *parts, batches):
    optimizers = [torch.optim.Adam(each.parameters()) for each in parts]
    for x in batches:
        model.zero_grad()
        model(x).sum().backward()
        for each in optimizers:
            each.step()
    return [each.tolist() for each in model.parameters()]


torch.manual_seed(0)
batches, model = list(torch.rand(6, 8, 4)), Root()
batches[3][5, 0] = -1
spared = copy.deepcopy(model)
print(
    train(model, model.fc1, model.fc2, batches=batches)
    == train(spared, spared, batches=batches[:3] + batches[4:])
)


def failing_after_two_steps():
    from pyhookext.monitor.recorder import Recorder

    yield from batches[:2]
    Recorder.is_training = None
    yield from batches[4:]


model = Unlucky()
print(len(train(model, model, batches=failing_after_two_steps())))
raise MemoryError("the script's own")
