import copy
import math

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reference import assert_stats
from tests.support import ALL_ATS, hook_count, mlp


def test_every_at_against_plain_autograd(backend):
    model, expected = mlp(), {at: [] for at in ALL_ATS}
    with hx.watch(model, "act", at=ALL_ATS) as mon:
        for _ in range(3):
            x = torch.randn(32, 8)
            model(x).square().sum().backward()
            before = model.fc1(x)
            after = before.relu()
            gradients = torch.autograd.grad(model.fc2(after).square().sum(), (before, after))
            for at, tensor in zip(ALL_ATS, (before, after, *gradients), strict=True):
                expected[at].append(tensor)
    for at in ALL_ATS:
        assert_stats(mon.at(at)["act"], *expected[at])
    assert hook_count(model) == 0


@pytest.mark.parametrize("autocast", [False, True])
def test_watching_changes_no_bit(backend, autocast):
    def train(model):
        torch.manual_seed(1)
        x = torch.randn(4, 3, 8, 8, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast):
            output = model(x)
        output.square().sum().backward()
        gradients = [each.grad for each in (x, *model.parameters())]
        return [output, *gradients, *model.buffers(), torch.get_rng_state()]

    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.Flatten(2)]
    bare = nn.Sequential(*layers, nn.Linear(36, 5), nn.ReLU(True))
    watched = copy.deepcopy(bare)
    with hx.watch(watched, at=ALL_ATS) as mon:
        torch.testing.assert_close(train(watched), train(bare), rtol=0, atol=0)
    assert len(mon.at("grad_output")) == 7


def test_reset_and_frozen_reads():
    model, first, second = mlp(), torch.randn(4, 8), torch.randn(6, 8)
    mon = hx.watch(model, "", at="input")
    model(first)
    stats, report = mon[""], mon.report()
    mon.reset()
    assert list(mon) == []
    model(second)
    mon.close()
    model(first)
    assert_stats(stats, first)
    assert_stats(report[""], first)
    assert_stats(mon[""], second)


def test_tap():
    mon, x = hx.watch(mlp()), torch.randn(5, requires_grad=True)
    hidden = x * 2
    assert mon.tap("hidden", hidden) is hidden
    hidden.square().sum().backward()
    assert_stats(mon["hidden"], hidden)
    assert_stats(mon.at("grad_output")["hidden"], 2 * hidden)
    with pytest.raises(ValueError, match="another name"):
        mon.tap("fc1", x)


def test_state_follows_a_model_that_is_moved():
    model, x = mlp().to("meta"), torch.randn(3, 8)
    with hx.watch(model, "fc1") as mon:
        model(x.to("meta"))
        model.to_empty(device="cpu").load_state_dict(mlp().state_dict())
        first, second = model.fc1(x), model.double().fc1(x.double())
    assert_stats(mon["fc1"], first, second)


def test_a_complex_layer_is_skipped_with_one_warning():
    model = nn.Identity()
    with hx.watch(model) as mon, pytest.warns(UserWarning, match="complex") as caught:
        model(model(torch.ones(2) * 1j))
    assert len(caught) == 1
    with pytest.raises(KeyError, match="skipped"):
        mon[""]


def test_reading_a_site_without_data_says_why():
    model = mlp()
    mon = hx.watch(model, ["fc1", "fc2"])
    model.fc1(torch.randn(1, 8))
    for read, reason in [
        (lambda: mon["fc2"], "did not run"),
        (lambda: mon["act"], "not selected"),
        (lambda: mon["fc11"], "closest names are 'fc1'"),
        (lambda: mon.at("grad_output")["fc1"], "backward"),
        (lambda: mon.at("input"), "Add it to at="),
    ]:
        with pytest.raises(KeyError, match=reason):
            read()
    assert list(mon) == ["fc1"]


def test_printed_report():
    model = nn.Sequential()
    model.add_module("a\x1b[2J", nn.Identity())
    with hx.watch(model, at="output") as mon:
        model(torch.tensor([0.0, 1.0, 2.0, math.nan]))
    lines = str(mon.report()).splitlines()
    row = next(line for line in lines if "Identity" in line).split()
    assert row[:10] == [r"a\x1b[2J", "Identity", "4", "1", "1", "0", "2", "25.0%", "1", "-"]
    assert "█" in "".join(row[10:])
    assert not any("\x1b" in line for line in lines)
