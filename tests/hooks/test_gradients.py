"""Each gradient counts once, however often its tensor comes by."""

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.support import Apply

KINDS_OF_TENSOR = {"leaf": lambda x: x, "result": lambda x: x * 1, "view": lambda x: (x * 1)[:]}


@pytest.fixture(params=KINDS_OF_TENSOR)
def x(request):
    return KINDS_OF_TENSOR[request.param](torch.randn(4, requires_grad=True))


def full(*values):
    return [torch.full((4,), float(each)) for each in values]


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_an_input_that_is_reused_pass_after_pass(observe, x, option):
    model = Apply(lambda x: 2 * x)
    with observe(model, "", "grad_input") as seen:
        for n in (1, 2, 3):
            (n * model(x)).sum().backward(**{option: True})
    seen.check_passes("", "grad_input", *full(2, 4, 6))


@pytest.mark.parametrize("together", [False, True])
def test_a_returned_parameter(observe, together):
    table = nn.Parameter(torch.randn(4))
    model = Apply(lambda: table)
    with observe(model, "", "grad_output") as seen:
        losses = [n * model().sum() for n in (1, 2, 3)]
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        # Here and after an update, the layer has no part.
        with torch.no_grad():
            table -= table.grad
        table.sum().backward()
    seen.check_passes("", "grad_output", *(full(6) if together else full(1, 2, 3)))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_that_gets_one_tensor_twice(observe, compiled):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Apply(lambda x: 2 * x)

        def forward(self, x):
            hidden = x.sin()
            return self.layer(hidden) + self.layer(hidden)

    torch.compiler.reset()
    model = Twice()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with observe(model, "layer", "grad_input") as seen:
        run(torch.randn(4, requires_grad=True)).sum().backward()
    # Each call is paired with its gradient, and the statistics hold it once.
    seen.check("layer", "grad_input", *(full(4) if seen.kind == "watch" else full(4, 4)))


def test_a_gradient_penalty_equals_a_plain_tensor_hook(observe):
    def penalise(model):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    def keep_gradients(module, args, output):
        output.register_hook(expected.append)

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    x, expected = torch.randn(2, 3, 4, requires_grad=True), []
    with model[0].register_forward_hook(keep_gradients):
        plain = penalise(model)
    with observe(model, "0", "grad_output") as seen:
        torch.testing.assert_close(penalise(model), plain, rtol=0, atol=0)
    assert len(expected) == 2
    seen.check_passes("0", "grad_output", *expected)


def test_two_observers_and_a_plain_hook_share_a_tensor(x):
    model, plain = nn.Identity(), []
    with hx.watch(model) as first, hx.watch(model) as second:
        output = model(x)
        output.register_hook(plain.append)
        output.sum().backward()
    assert [each.at("grad_output")[""].count for each in (first, second)] == [4, 4]
    assert len(plain) == 1
