import io
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reference import assert_channels

INPUTS = torch.arange(7 * 12.0).view(7, 4, 3).sin()
INPUTS[2, 0, 0] = math.nan


def watched(**options):
    model = nn.Identity()
    return model, hx.watch(model, **{"every": 2, "history": 3, "channel_dim": 1, **options})


def run(model, mon, inputs):
    for x in inputs:
        model(x)
        mon.step()


def fresh_state():
    run(*(pair := watched()), INPUTS[:3])
    saved = io.BytesIO()
    torch.save(pair[1].state_dict(), saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=True)


def state_of_version_1():
    return torch.load(Path(__file__).with_name("state_v1.pt"), weights_only=True)


def state_of_version_2():
    return torch.load(Path(__file__).with_name("state_v2.pt"), weights_only=True)


@pytest.mark.parametrize("state", [fresh_state, state_of_version_1, state_of_version_2])
def test_a_resumed_run_equals_an_unbroken_one(backend, state):
    model, mon = watched()
    model(torch.full((2, 3), 1e9))
    mon.load_state_dict(state())
    run(model, mon, INPUTS[3:])
    run(*(unbroken := watched()), INPUTS)
    assert mon[""].count == 48
    torch.testing.assert_close(mon.history(""), unbroken[1].history(""), equal_nan=True)
    assert mon.history("")["step"].tolist() == [2, 4, 6]
    assert mon.first_nonfinite() == unbroken[1].first_nonfinite()
    assert mon.first_nonfinite().step == 2
    assert mon[""].histogram.counts.sum() == 47
    if state is not state_of_version_1:
        assert_channels(mon[""], list(INPUTS[::2]), 1)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda state: state.pop("format"), {}, "state_dict"),
        (lambda state: state.update(version=3), {}, "Upgrade"),
        (lambda state: None, {"histogram": False}, "histogram="),
        (lambda state: None, {"at": "input"}, "at="),
        (lambda state: state["record"].update({"totals.mean": torch.zeros(10)}), {}, "damaged"),
        (lambda state: state["record"]["histograms.keys"].add_(10**4), {}, "damaged"),
        (lambda state: state.update(step=-1), {}, "damaged"),
    ],
)
def test_a_refused_state_loses_nothing(damage, options, message):
    state, (model, mon) = fresh_state(), watched(**options)
    damage(state)
    model(INPUTS[0])
    with pytest.raises(ValueError, match=message):
        mon.load_state_dict(state)
    assert mon[""].count == 12


def test_a_model_that_version_1_pickled_with_its_monitor():
    """It watches outputs, parameters and their gradients, with on_nonfinite="raise"."""
    model = torch.load(Path(__file__).parent / "watched_model_v1.pt", weights_only=False)
    output = model(torch.randn(3, 2))
    output.sum().backward()
    model.monitor.step()
    assert model.monitor["1"].max == output.max()
    assert model.monitor.at("param_grad")["0.0.weight"].max == model[0][0].weight.grad.max()
    model(torch.full((3, 2), math.nan)).sum().backward()
    with pytest.raises(FloatingPointError):
        model.monitor.step()
