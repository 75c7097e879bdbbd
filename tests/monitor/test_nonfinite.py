import math

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.support import Apply


def chain(*functions):
    """The layers run in reverse of the order in which they are registered."""
    model = Apply(lambda x: torch.nn.Sequential(*reversed(list(model.children())))(x))
    for name, function in reversed(functions):
        model.add_module(name, function if isinstance(function, nn.Module) else Apply(function))
    return model


def train(model, inputs, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mon = hx.watch(model, optimizer=optimizer, **options)
    for x in inputs:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    return mon


def where(mon):
    found = mon.first_nonfinite()
    assert found == mon.report().first_nonfinite()
    return found and (found.step, found.name, found.at)


def around(function):
    return chain(("gain", nn.PReLU(init=1.0)), ("culprit", function), ("fc", nn.Linear(4, 2)))


GOOD, ZERO, NEGATIVE = torch.ones(3, 4), torch.zeros(3, 4), -torch.ones(3, 4)


def test_in_the_forward_pass(backend):
    assert where(train(around(torch.sqrt), [GOOD, GOOD, NEGATIVE, GOOD])) == (
        2,
        "culprit",
        "output",
    )


def test_in_the_backward_pass(backend):
    assert where(train(around(torch.sqrt), [GOOD, ZERO, GOOD])) == (1, "gain", "grad_output")


def test_negative_infinity_that_turns_into_nan(backend):
    assert where(train(around(torch.log), [GOOD, ZERO])) == (1, "culprit", "output")


def attention(last):
    causal = torch.full((3, 4), -math.inf).triu(1)
    return chain(
        ("fc", nn.Linear(4, 4)),
        ("mask", lambda x: x + causal),
        ("softmax", nn.Softmax(-1)),
        ("last", last),
    )


def test_a_deliberate_mask_is_no_alarm_and_takes_no_blame(backend):
    assert where(train(attention(torch.square), [GOOD] * 3, on_nonfinite="raise")) is None
    assert where(train(attention(lambda x: x * math.nan), [GOOD])) == (0, "last", "output")


def test_raise_comes_before_the_weights_are_spoilt():
    model = around(torch.sqrt)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    mon = hx.watch(model, optimizer=optimizer, on_nonfinite="raise")
    for step, x in enumerate([GOOD, NEGATIVE, GOOD, NEGATIVE]):
        optimizer.zero_grad()
        model(x).sum().backward()
        if x is GOOD:
            optimizer.step()
            continue
        with pytest.raises(FloatingPointError, match=f"output of 'culprit', in step {step}"):
            optimizer.step()
    assert all(each.isfinite().all() for each in model.parameters())
    assert where(mon) == (1, "culprit", "output")


def test_warn_warns_once():
    with pytest.warns(UserWarning, match="'culprit', in step 1") as caught:
        train(around(torch.sqrt), [GOOD, NEGATIVE, GOOD], on_nonfinite="warn")
    assert len(caught) == 1


def test_sampling_sees_the_damage_at_the_next_recorded_step():
    mon = train(around(torch.sqrt), [GOOD, NEGATIVE, GOOD, GOOD], every=3)
    assert where(mon) == (3, "fc", "output")


@pytest.mark.parametrize(("x", "expected"), [(NEGATIVE, "step 0"), (ZERO, "'gain', in step 3")])
def test_a_scaler_hides_no_real_fault(x, expected):
    model = around(torch.sqrt)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    hx.watch(model, optimizer=optimizer, scaler=scaler, on_nonfinite="raise")

    def run():
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    with pytest.raises(hx.Error, match=expected):
        run()
