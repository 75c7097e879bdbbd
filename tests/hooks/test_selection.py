import re

import pytest
import torch
from torch import nn
from torch.ao import quantization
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


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.act = scale, nn.Tanh()

    def forward(self, x):
        return self.act(x) * next(self.parameters())


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, x):
        return nn.functional.linear(x, self.proj.weight)


def quantised(prepare, convert=lambda model: model):
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    model = nn.Sequential(stubs[0], nn.Linear(4, 4), stubs[1])
    model.qconfig = quantization.default_qat_qconfig
    model = prepare(model)
    model(torch.randn(8, 4))
    return convert(model)


def dynamic(layer):
    return quantization.quantize_dynamic(nn.Sequential(layer))


def adapted():
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=2, target_modules=["0"])
    return inject_adapter_in_model(config, nn.Sequential(nn.Linear(4, 4)))


LAYERS_WITH_CHILDREN = {
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8), {"self_attn", "linear1"}),
    "own parameter": (lambda: nn.Sequential(Scaled(nn.Parameter(torch.ones(4)))), {"0", "0.act"}),
    "parameter list": (lambda: nn.Sequential(Scaled(nn.ParameterList([torch.ones(4)]))), {"0"}),
    "child never called": (lambda: nn.Sequential(Borrowing()), {"0"}),
    "observed": (lambda: quantised(quantization.prepare), {"0", "1", "1.activation_post_process"}),
    "qat": (lambda: quantised(quantization.prepare_qat), {"0", "1", "1.weight_fake_quant"}),
    "quantised": (lambda: quantised(quantization.prepare_qat, quantization.convert), {"0", "1"}),
    "dynamic linear": (lambda: dynamic(nn.Linear(4, 4)), {"0"}),
    "dynamic lstm": (lambda: dynamic(nn.LSTM(4, 4)), {"0", "0:1.0"}),
    "lora": (adapted, {"0", "0.base_layer", "0.lora_A.default"}),
}


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", LAYERS_WITH_CHILDREN)
def test_layers_that_compute_beside_their_children_are_chosen(observe, kind):
    make, expected = LAYERS_WITH_CHILDREN[kind]
    model = make()
    with observe(model, None) as seen:
        model(torch.randn(2, 3, 4))
    assert expected <= seen.names()
    assert "" not in seen.names()
