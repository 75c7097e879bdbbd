import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.support import hook_count, mlp


def test_events_come_in_execution_order():
    model, events = mlp(), []
    with hx.hook(model, ["fc1", "fc2"], events.append, at=("input", "output", "grad_output")):
        model(torch.randn(2, 8)).sum().backward()
    assert [f"{each.name} {each.at}" for each in events] == [
        *("fc1 input", "fc1 output", "fc2 input", "fc2 output"),
        *("fc2 grad_output", "fc1 grad_output"),
    ]
    assert not any(each.tensor.requires_grad or each.call or each.shard for each in events)
    assert hook_count(model) == 0


def test_what_the_function_returns_changes_nothing_and_is_announced_once():
    model, x = nn.Tanh(), torch.zeros(3, requires_grad=True)
    observer = hx.hook(model, "", lambda e: e.tensor + 1, at=("input", "output", "grad_output"))
    with observer, pytest.warns(hx.Notice, match="returned a tensor") as told:
        (output := model(x)).sum().backward()
    assert (output.tolist(), x.grad.tolist(), len(told)) == ([0] * 3, [1] * 3, 1)


@pytest.mark.parametrize(
    "part",
    [lambda x: x, lambda x: x[0], lambda x: x.detach().T, lambda x: x[1:].numpy(), nn.Parameter],
)
def test_whatever_the_function_keeps_is_safe(part):
    model, x, kept = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(8, 4), []
    with hx.hook(model, "0", lambda event: kept.append(part(event.tensor))):
        model(x)
    torch.testing.assert_close(kept, [part(model[0](x).detach())], rtol=0, atol=0)


def test_a_function_that_writes_does_not_change_the_model():
    def clear(event):
        event.tensor.zero_()

    model, x = nn.Identity(), torch.ones(3, requires_grad=True)
    with hx.hook(model, "", clear, at=("output", "grad_output")):
        model(x).sum().backward()
    assert x.tolist() == x.grad.tolist() == [1] * 3


def test_the_copy_can_be_turned_off():
    model, x, addresses = nn.Identity(), torch.ones(3), []
    with hx.hook(model, "", lambda event: addresses.append(event.tensor.data_ptr()), copy=False):
        model(x)
    assert addresses == [x.data_ptr()]


def test_the_function_may_raise_or_close():
    model, x = mlp(), torch.randn(1, 8)
    with pytest.raises(ZeroDivisionError), hx.hook(model, "act", lambda event: 1 / 0):
        model(x)
    observer = hx.hook(model, None, lambda event: observer.close())
    model(x)
    assert hook_count(model) == 0


def test_arguments_in_the_wrong_order():
    with pytest.raises(TypeError, match=r"hook\(model, layers, fn\)"):
        hx.hook(mlp(), print, "fc1")
