"""`backward=True`: faults that the forward pass does not show."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyhookext as hx
from benchmarks.ports.scoring import FAMILIES
from tests.comparison.families import named
from tests.comparison.making import transpose, twins, words
from tests.support import Apply


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return nn.functional.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_backward_is_blamed_on_its_module(dtype):
    reference, candidate, x = twins()
    candidate.to(dtype).blocks[1].act = Apply(WrongSlope.apply)
    assert hx.compare(reference, candidate, x).same
    assert hx.compare(reference, candidate, x, backward=True).culprits == ["blocks.1.act"]


def test_a_detached_branch():
    reference, candidate, x = twins()
    candidate.blocks[1].act = Apply(lambda x: nn.functional.gelu(x).detach())
    result = hx.compare(reference, candidate, x, backward=True)
    assert result.culprits == ["blocks.1.act"]
    assert "No gradient passes through it" in words(result)


def test_a_frozen_weight():
    reference, candidate, x = twins()
    candidate.blocks[2].down.weight.requires_grad_(False)
    result = hx.compare(reference, candidate, x, backward=True)
    assert result.culprits == ["blocks.2.down"]
    assert "requires_grad=False" in words(result)


def test_a_weight_that_is_tied_in_one_model_alone():
    reference, candidate, x = twins()
    reference.blocks[1].up.weight = reference.blocks[0].up.weight
    candidate.load_state_dict(reference.state_dict())
    assert "tied to another in the reference alone" in words(
        hx.compare(reference, candidate, x, backward=True)
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(reentrant):
    reference, candidate, x = twins()
    plain = candidate.blocks[1].forward
    candidate.blocks[1].forward = lambda x: checkpoint(plain, x, use_reentrant=reentrant)
    hx.compare(reference, candidate, x, backward=True).assert_same()


def test_a_model_that_rounds_otherwise_with_gradients_on():
    reference = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 8))
    candidate = copy.deepcopy(reference).bfloat16()
    candidate[0].register_forward_hook(lambda _, __, y: y + 1 - 1 if y.requires_grad else y)
    hx.compare(reference, candidate, torch.randn(32, 64), backward=True).assert_same()


@pytest.mark.parametrize("name", [each.name for each in FAMILIES])
def test_a_sound_port_has_the_same_gradients(name):
    result = hx.compare(*named(name).models(), backward=True)
    result.assert_same()
    assert {"grad_output", "param_grad"} <= {each.at for each in result.rows}


def test_gradients_wait_for_the_forward_pass_to_agree():
    reference, candidate, x = twins()
    transpose(candidate.blocks[1].up)
    result = hx.compare(reference, candidate, x, backward=True)
    assert result.culprits == ["blocks.1.up"]
    assert "The gradients were not compared" in words(result)


def test_a_result_without_a_gradient_is_refused():
    cut = Apply(torch.Tensor.detach)
    with pytest.raises(ValueError, match=r"nothing that the \w+ returns has a gradient"):
        hx.compare(cut, cut, torch.randn(8, 8), backward=True)
