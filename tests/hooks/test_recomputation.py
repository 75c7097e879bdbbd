"""Under activation checkpointing, values and gradients count once."""

import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpoints


def save_matmuls(context, op, *args, **kwargs):
    policy = checkpoints.CheckpointPolicy
    saved = op in (torch.ops.aten.addmm.default, torch.ops.aten.clone.default)
    return policy.MUST_SAVE if saved else policy.PREFER_RECOMPUTE


REENTRANT = functools.partial(checkpoints.checkpoint, use_reentrant=True)
PLAIN = functools.partial(checkpoints.checkpoint, use_reentrant=False)
SELECTIVE = functools.partial(
    PLAIN, context_fn=lambda: checkpoints.create_selective_checkpoint_contexts(save_matmuls)
)


def direct(function, x):
    return function(x)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x, outer, inner):
        def block(x):
            return self.act(self.fc(x.clone())).sin()

        return outer(lambda x: inner(block, inner(block, x).cos()), x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", [direct, REENTRANT, PLAIN, SELECTIVE], ids="drps")
@pytest.mark.parametrize("inner", [direct, REENTRANT, PLAIN], ids="drp")
def test_checkpoints_count_once(observe, outer, inner):
    model, x = Nested(), torch.randn(3, 4, requires_grad=True)
    first = model.fc(x)
    second = model.fc(first.tanh().sin().cos())
    *expected, weight_grad = torch.autograd.grad(
        second.tanh().sin().sum(), [first, second, model.fc.weight]
    )
    with observe(model, "fc", ("output", "grad_output")) as seen:
        model(x, outer, inner).sum().backward()
    seen.check("fc", "output", first, second)
    seen.check("fc", "grad_output", *expected)
    assert torch.equal(model.fc.weight.grad, weight_grad)
