"""Each gradient counts once, whatever happens to its tensor."""

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.support import ALL_ATS, Apply, mlp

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


def test_in_place_relu_after_batch_norm(observe):
    model, x = nn.Sequential(nn.BatchNorm1d(5), nn.ReLU(inplace=True)), torch.randn(9, 5)
    before = model[0](x)
    after = before.relu()
    before_grad, after_grad = torch.autograd.grad(
        after.square().sum() + after.sum(), [before, after]
    )
    with observe(model, None, ALL_ATS) as seen:
        output = model(x)
        (output.square().sum() + output.sum()).backward()
    seen.check("0", "output", before)
    seen.check("1", "input", before)
    seen.check("1", "output", after)
    seen.check("0", "grad_output", before_grad)
    seen.check("1", "grad_input", before_grad)
    seen.check("1", "grad_output", after_grad)


def test_a_view_changed_in_place_gets_its_gradient(observe):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True)), torch.randn(2, 3, 4)
    hidden = model[0](x)
    assert hidden._base is not None
    (expected,) = torch.autograd.grad(hidden.relu().square().sum(), [hidden])
    with observe(model, None, ("grad_output", "grad_input")) as seen:
        model(x).square().sum().backward()
    seen.check("0", "grad_output", expected)
    seen.check("1", "grad_input", expected)


def test_a_partial_view_changed_in_place_is_missing_and_still_an_alias(observe):
    head, x = Apply(lambda x: x[:2]), torch.ones(4, requires_grad=True)
    with observe(head, "", "grad_output") as seen:
        whole = x * 1
        head(whole).mul_(3)
        whole.sum().backward()
    assert whole.tolist() == x.grad.tolist() == [3, 3, 1, 1]
    seen.check_missing("", "grad_output", "changed in place")


def test_a_view_changed_through_an_alias(observe):
    def layer(x):
        base = x * 1
        view = base[:2]
        base.mul_(2)
        return view

    model, x = Apply(layer), torch.ones(4, requires_grad=True)
    with observe(model, "", ("output", "grad_output")) as seen:
        (5 * model(x)).sum().backward()
    seen.check("", "output", torch.full((2,), 2.0))
    seen.check("", "grad_output", torch.full((2,), 5.0))


def test_a_leaf_input_used_again_after_closing(observe):
    model, x = mlp(), torch.randn(2, 8, requires_grad=True)
    with observe(model, "fc1", "grad_input") as seen:
        model(x).sum().backward()
        expected = x.grad.clone()
        x.sum().backward()
    assert not x._backward_hooks
    seen.check("fc1", "grad_input", expected)


def test_sparse_gradients(observe):
    table, ids = torch.randn(6, 3, requires_grad=True), torch.tensor([1, 1, 4])
    model = Apply(lambda x: x * 1)
    with observe(model, "", "grad_output") as seen:
        nn.functional.embedding(ids, model(table), sparse=True).sum().backward()
    seen.check("", "grad_output", table.grad.to_dense())
