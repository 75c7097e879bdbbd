import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import pyhookext as hx
from tests.support import hook_count, mlp


def nested():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    model = nn.Sequential()
    model.add_module("blocks", blocks)
    model.add_module("head", nn.Linear(4, 1))
    return model


def names_seen(model, layers):
    with hx.watch(model, layers, at="output") as mon:
        model(torch.randn(2, 4))
    return list(mon)


LEAVES = ["blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1", "head"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (None, LEAVES),
        ("", [""]),
        ("head", ["head"]),
        ("*", ["blocks", "head"]),
        ("blocks.*", ["blocks.0", "blocks.1"]),
        ("**.1", ["blocks.0.1", "blocks.1", "blocks.1.1"]),
        ("**.head", ["head"]),
        (re.compile(r"blocks\.\d\.0"), ["blocks.0.0", "blocks.1.0"]),
        (nn.Tanh, ["blocks.0.1", "blocks.1.1"]),
        (["head", nn.Linear], ["blocks.0.0", "blocks.1.0", "head"]),
    ],
)
def test_selectors(layers, expected):
    assert names_seen(nested(), layers) == expected


def test_module_as_selector():
    model = nested()
    assert names_seen(model, model.blocks[1]) == ["blocks.1"]


def test_names_ignore_wrappers():
    model = nested()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    wrapped = nn.DataParallel(model)
    assert hx.unwrap(wrapped) is model
    assert names_seen(wrapped.cpu() if not wrapped.device_ids else model, None) == LEAVES


def test_a_parametrized_layer_is_a_leaf():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    assert names_seen(model, None) == ["0"]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["fc1", "fc3"], "matches 'fc3'. The closest names are 'fc2', 'fc1'"),
        (re.compile("fc"), "whole name"),
        (nn.Conv2d, "matches Conv2d"),
        (nn.ReLU(), "this very model"),
        (3, "found 3"),
    ],
)
def test_a_bad_selector_raises_and_leaves_no_hook(layers, message):
    model = mlp()
    with pytest.raises(hx.Error, match=message):
        hx.hook(model, layers, print)
    assert hook_count(model) == 0


def test_bad_at_model_and_function():
    with pytest.raises(ValueError, match="'grad_output'"):
        hx.watch(mlp(), at="gradient")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        hx.watch(mlp().state_dict())
    with pytest.raises(TypeError, match=r"hook\(model, layers, fn\)"):
        hx.hook(mlp(), print, "fc1")
