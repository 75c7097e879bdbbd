"""Parameters that change after attaching, and gradients before clipping."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import pyhookext as hx
from tests.reference import assert_stats
from tests.support import Apply, mlp

ATS = ("param", "param_grad", "param_grad_unclipped", "param_update")


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("change", "new_name"),
    [
        (parametrizations.spectral_norm, "fc1.parametrizations.weight.original"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "fc1.weight_orig"),
    ],
)
def test_a_renamed_weight_is_followed_and_training_is_the_same(change, new_name, recwarn):
    def run(watched):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        mon = watched and hx.watch(model, at=ATS, optimizer=optimizer)
        train(model, optimizer)
        change(model.fc1)
        train(model, optimizer)
        return model.state_dict(), mon

    (plain, _), (watched, mon) = run(False), run(True)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    for at in ATS:
        assert mon.history("fc1.weight", at)["step"].tolist() == [0, 1]
        assert mon.history(new_name, at)["step"].tolist() == [2, 3]
    (told,) = [str(each.message) for each in recwarn if each.category is hx.Notice]
    assert "'fc1.weight'" in told
    assert new_name in told
    assert "fc1.weight [gone]" in str(mon.report())


def test_a_replaced_layer_and_a_replaced_parameter():
    model = mlp()
    mon = hx.watch(model, "fc2", at="param")
    for value in range(4):
        if value % 2:
            model.fc2 = nn.Linear(16, 4)
        model.fc2.bias = nn.Parameter(torch.full((4,), float(value)))
        mon.step()
    assert mon.history("fc2.bias")["mean"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("through", ["model", "parts", "checkpoints"])
@pytest.mark.parametrize("scale", [None, 1024])
def test_unclipped_gradients_are_those_of_the_last_backward_pass(backend, through, scale):
    layers = mlp()
    recomputed = Apply(lambda x: checkpoint(layers, x.requires_grad_(), use_reentrant=True))
    model = nn.Sequential(recomputed)
    recomputed.layers = layers
    run = {"model": layers, "parts": lambda x: layers.fc2(layers.fc1(x)), "checkpoints": model}
    watched, name = (
        (model, "0.layers.fc1.weight") if through == "checkpoints" else (layers, "fc1.weight")
    )
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    mon = hx.watch(watched, at=ATS[1:3], optimizer=optimizer, scaler=scaler)
    unclipped, clipped = [], []
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(3):
            scaler.scale(run[through](torch.randn(4, 8)).square().sum()).backward()
        scaler.unscale_(optimizer)
        unclipped.append(layers.fc1.weight.grad.clone())
        nn.utils.clip_grad_norm_(layers.parameters(), 0.01)
        clipped.append(layers.fc1.weight.grad.clone())
        scaler.step(optimizer)
        scaler.update()
    assert_stats(mon.at("param_grad_unclipped")[name], *unclipped)
    assert_stats(mon.at("param_grad")[name], *clipped)
    mon.close()
    assert not layers.fc1.weight._post_accumulate_grad_hooks


def test_gradients_that_come_and_go_and_a_model_that_changes_its_dtype():
    model = mlp()
    mon, expected = hx.watch(model, at="param_grad"), []
    for layer, dtype in (
        (model.fc1, torch.float32),
        (model, torch.float32),
        (model, torch.float64),
    ):
        model.to(dtype).zero_grad()
        layer(torch.randn(4, 8, dtype=dtype)).sum().backward()
        expected.append(copy.deepcopy(model.fc1.weight.grad))
        mon.step()
    assert_stats(mon["fc1.weight"], *expected)
    assert mon.history("fc2.bias")["step"].tolist() == [1, 2]
