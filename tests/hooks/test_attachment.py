"""What cannot be observed is skipped or refused, with the reason."""

import pytest
import torch
from torch import nn

from tests.support import ALL_ATS, hook_count, mlp


def test_layers_that_never_fire_say_why(observe):
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 2), "fc": nn.Linear(4, 4)})
    x = torch.randn(3, 4)
    with observe(model, None) as seen:
        model.fc.forward(model.attention(x, x, x)[0])
    seen.check_missing("attention.out_proj", "output", "never calls it")
    seen.check_missing("fc", "output", r"layer\.forward")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", ["script", "trace"])
def test_torchscript_is_refused(observe, convert):
    examples = [torch.ones(1, 8)] if convert == "trace" else []
    model = nn.Sequential(nn.Tanh(), getattr(torch.jit, convert)(mlp(), *examples))
    with pytest.raises(RuntimeError, match="TorchScript"):
        observe(model, None)
    assert hook_count(model[0]) == len(model._forward_pre_hooks) == 0


def test_inference_mode_first(observe):
    model, x = nn.Identity(), torch.randn(5)
    with torch.inference_mode():
        seen = observe(model, "")
        model(torch.empty(0))
        model(x * 1 if seen.kind == "capture" else x[:0])
    seen.events.clear()
    model(x)
    seen.check("", "output", x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacrev])
def test_function_transforms_skip_with_one_warning(observe, transform):
    model, x = mlp(), torch.randn(3, 8)
    function = transform(lambda x: model(x).sum())
    expected = function(x)
    with observe(model, None, ALL_ATS) as seen, pytest.warns(UserWarning, match="func") as caught:
        assert torch.equal(function(x), expected)
    assert len(caught) == 1
    seen.check_missing("fc1", "output", "skipped")


def test_meta_tensors_are_skipped(observe):
    model = mlp().to("meta")
    with observe(model, "fc1") as seen:
        model(torch.ones(1, 8, device="meta"))
    seen.check_missing("fc1", "output", "meta")
