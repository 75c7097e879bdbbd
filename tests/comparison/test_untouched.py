"""Both models, the input and the process are left as they were."""

import copy

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.comparison.making import twins
from tests.support import hook_count


class Stateful(nn.Module):
    """Its forward pass writes to a buffer, a parameter, an attribute and its input."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16, max_norm=1.0)
        self.norm, self.out = nn.BatchNorm1d(16), nn.Linear(16, 16)
        self.calls, self.history = 0, []

    def forward(self, ids, x):
        self.calls += 1
        self.history.append(len(x))
        return self.out(self.norm(x.relu_() + self.embed(ids)))


def tensors_of(model):
    return [*model.parameters(), *model.buffers()]


@pytest.mark.parametrize("options", [{}, {"backward": True}, {"promote": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_changes(options, dtype):
    reference = Stateful()
    models = nn.ModuleList([reference, copy.deepcopy(reference).to(dtype)])
    gradient = reference.out.weight.grad = torch.ones(16, 16)
    inputs = torch.randint(20, (12,)), torch.randn(12, 16)
    before, objects = copy.deepcopy((models.state_dict(), inputs)), tensors_of(models)
    random = torch.get_rng_state()

    hx.compare(*models, inputs, **options).assert_same()

    torch.testing.assert_close((models.state_dict(), inputs), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(objects, tensors_of(models), strict=True))
    assert [x.grad for x in models.parameters() if x.grad is not None] == [gradient]
    assert gradient.eq(1).all()
    assert [(x.calls, x.history, x.training) for x in models] == [(0, [], True)] * 2
    assert hook_count(models) == 0
    assert torch.equal(torch.get_rng_state(), random)


def test_a_monitor_sees_nothing_of_a_comparison():
    reference, candidate, x = twins()
    with hx.watch(candidate) as mon:
        candidate(x)
        hx.compare(reference, candidate, x, backward=True).assert_same()
    assert mon["head"].count == 4 * 6 * 10


def test_a_graph_from_before_can_still_run_backward():
    reference, candidate, x = twins()
    loss = candidate(x).sum()
    hx.compare(reference, candidate, x, backward=True)
    loss.backward()
    reference(x).sum().backward()
    assert torch.equal(candidate.blocks[0].up.weight.grad, reference.blocks[0].up.weight.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_matter(mode):
    reference, candidate, x = twins()
    with mode():
        assert hx.compare(reference, candidate, x.clone(), backward=True).same
        assert not torch.is_grad_enabled()
