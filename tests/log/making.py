"""A small training run, and what plain PyTorch says about its steps."""

import time

import torch
from torch import nn

import pyhookext as hx
from pyhookext.statistics.figures import FIGURES


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.fc1, model.act, model.fc2 = nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def batch(step, seed=0):
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(step + 10_000 * seed))


def train(model, optimizer, steps, seed=0):
    """Returns each step's output of fc1, in float64."""
    outputs = {}
    for step in steps:
        x = batch(step, seed)
        outputs[step] = nn.functional.linear(x, model.fc1.weight, model.fc1.bias).detach().double()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return outputs


def logged(folder, steps, seed=0, **options):
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=folder, **options):
        return train(model, optimizer, range(steps), seed)


def assert_holds(run, outputs, histogram=True):
    """The run has these outputs of fc1, and no others."""
    history, everything = run.history("fc1"), torch.cat(list(outputs.values()))
    assert history["step"].tolist() == list(outputs)
    for name in ("mean", "std", "max"):
        expected = torch.stack([getattr(each, name)() for each in outputs.values()])
        torch.testing.assert_close(history[name], expected, rtol=1e-5, atol=1e-6)
    assert run["fc1"].count == everything.numel()
    assert abs(run["fc1"].std - everything.std()) < 1e-6
    if histogram:
        assert run["fc1"].histogram.counts.sum() == everything.numel()


def assert_same(run, report):
    """Every site, the hidden ones too."""
    ours, theirs = run._record, report._record
    assert ours.sites == theirs.sites
    assert (ours.run, ours.events) == (theirs.run, theirs.events)
    for name in FIGURES:
        torch.testing.assert_close(ours.figures[name], theirs.figures[name], equal_nan=True)
    assert ours.onsets.equal(theirs.onsets)
    for table in ("history", "histograms", "channels"):
        for column in ("lengths", "keys", "values"):
            a, b = (getattr(getattr(each, table), column) for each in (ours, theirs))
            assert a.tolist() == b.tolist(), (table, column)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
