"""`on_nonfinite="raise"` keeps NaN out of the weights, and stops no sound step."""

import math

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.support import Apply, mlp

GOOD, BAD = torch.ones(2, 8), torch.full((2, 8), math.nan)


def is_finite(model):
    return all(each.isfinite().all() for each in model.parameters())


def refused_steps(model, optimizer, batches, loss=torch.sum):
    refused = []
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        loss(model(x)).backward()
        try:
            optimizer.step()
        except FloatingPointError:
            refused.append(step)
        except KeyboardInterrupt:
            pass
    assert is_finite(model)
    return refused


def guarded(model, kind=torch.optim.SGD, **options):
    optimizer = kind(model.parameters(), lr=0.01)
    return optimizer, hx.watch(model, optimizer=optimizer, on_nonfinite="raise", **options)


class Interrupted(torch.optim.SGD):
    """Its step calls its parent's, so torch runs the hooks twice."""

    failures = 1

    def step(self, closure=None):
        self.failures -= 1
        if self.failures == 0:
            raise KeyboardInterrupt
        return super().step(closure)


def test_after_a_step_that_threw():
    model = mlp()
    torch.optim.SGD(model.parameters())
    optimizer, mon = guarded(model, Interrupted, at=("output", "param_update"))
    assert refused_steps(model, optimizer, [GOOD, BAD, GOOD, GOOD]) == [1]
    assert mon.history("fc1.bias", "param_update")["count"].tolist() == [16, 16]
    assert mon.history("fc1")["step"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("spoilt", [0, 2])
def test_in_every_evaluation_of_a_closure(spoilt):
    model, evaluations = mlp(), []
    optimizer, _ = guarded(model, torch.optim.LBFGS)

    def closure():
        optimizer.zero_grad()
        evaluations.append(model(BAD if len(evaluations) == spoilt else GOOD).square().sum())
        evaluations[-1].backward()
        return evaluations[-1]

    with pytest.raises(FloatingPointError, match="'fc1', in step 0"):
        optimizer.step(closure)
    assert len(evaluations) == spoilt + 1
    optimizer.state.clear()
    optimizer.step(closure)
    assert is_finite(model)


@pytest.mark.parametrize("order", [1, -1])
def test_several_monitors_stop_the_same_step_and_count_alike(order):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    policies = ["record", "raise", "raise"][::order]
    monitors = [hx.watch(model, optimizer=optimizer, on_nonfinite=each) for each in policies]
    assert refused_steps(model, optimizer, [GOOD, BAD, GOOD, GOOD]) == [1]
    for mon in monitors:
        assert mon.history("fc1")["nan"].tolist() == [0, 32, 0, 0]
        mon.close()
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize("every", [1, 50])
def test_a_nan_that_the_model_returns_with_finite_gradients(every):
    model = Apply(lambda x: {"score": (model.net(x) * 0 + x[0, 0]).log()})
    model.net = mlp()
    optimizer, mon = guarded(model, every=every)
    loss = lambda output: output["score"].sum()  # noqa: E731
    assert refused_steps(model, optimizer, [GOOD, -GOOD, GOOD], loss) == [1]
    assert list(mon) == ["net.fc1", "net.act", "net.fc2"]
    assert mon.first_nonfinite() == (hx.NonFinite(1, "", "output") if every == 1 else None)


@pytest.mark.parametrize("every", [1, 50])
def test_a_layer_that_is_not_watched(every):
    model = nn.Sequential(nn.PReLU(), Apply(torch.sqrt), nn.Linear(8, 2))
    optimizer, _ = guarded(model, layers="2", at="output", every=every)
    assert refused_steps(model, optimizer, [GOOD, 0 * GOOD, GOOD]) == [1]


def test_an_infinite_slope_that_reaches_no_parameter():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Apply(torch.sqrt))
    optimizer, mon = guarded(model)
    assert refused_steps(model, optimizer, [GOOD] * 3) == []
    assert mon.at("grad_output")["1"].posinf


@pytest.mark.parametrize("backward", [False, True])
def test_a_batch_that_the_user_dropped_and_a_validation_pass(backward):
    model = mlp()
    optimizer, _ = guarded(model)
    loss = model(BAD).sum()
    if backward:
        loss.backward()
    assert refused_steps(model, optimizer, [GOOD]) == []
    with torch.no_grad():
        model(BAD)
    assert refused_steps(model, optimizer, [GOOD, BAD]) == [1]


def test_gradients_that_went_wrong_after_the_backward_pass():
    model = mlp()
    optimizer, _ = guarded(model)
    model(GOOD).sum().backward()
    model.fc2.bias.grad.div_(0)
    with pytest.raises(FloatingPointError, match=r"'fc2\.bias'"):
        optimizer.step()


def test_parts_that_are_called_directly_and_odd_gradients():
    model = nn.ModuleDict({"table": nn.Embedding(4, 2, sparse=True)})
    model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    optimizer, _ = guarded(model, at="output")
    table = model.table
    for factors, name in (((math.inf, 1), "table.weight"), ((1, math.nan), "phase")):
        optimizer.zero_grad()
        (factors[0] * table(torch.tensor([1])) + factors[1] * model.phase.abs()).sum().backward()
        with pytest.raises(FloatingPointError, match=name):
            optimizer.step()


def test_a_tap_and_steps_by_hand():
    model = mlp()
    mon = hx.watch(model, on_nonfinite="raise")
    mon.tap("loss", model(GOOD).sum() + math.nan).backward()
    with pytest.raises(FloatingPointError, match="'loss', in step 0"):
        mon.step()
    with torch.no_grad():
        model(BAD)
    with pytest.raises(FloatingPointError, match="'fc1', in step 1"):
        mon.step()


def test_scalers_are_left_alone_in_any_order_of_closing():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    for order in (1, -1):
        monitors = [hx.watch(model, optimizer=optimizer, scaler=scaler) for _ in range(2)]
        for mon in monitors[::order]:
            assert "update" in vars(scaler)
            mon.close()
        assert "update" not in vars(scaler)


def test_the_finding_counts_the_step_in_which_it_began():
    model = nn.Identity()
    mon = hx.watch(model, history=2)
    for count in (0, 3, 7, 7, 7):
        model(torch.tensor([math.nan] * count + [1.0]))
        mon.step()
    (finding,) = mon.report().findings
    assert finding.figure == 3
    assert "in step 1, with 3 NaN" in str(finding)
