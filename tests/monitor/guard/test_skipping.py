"""`"skip"` leaves a step out as if `step()` had not been called."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyhookext as hx
from tests.incidents.making import Net, assert_identical, batch, everything, sound, train, watched


class CountsInItsGroup(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] = 0.01 / group["count"]
        return super().step(closure)


OPTIMIZERS = [
    torch.optim.AdamW,
    functools.partial(torch.optim.AdamW, fused=True),
    functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1, foreach=True),
    CountsInItsGroup,
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("with_closure", [False, True])
def test_the_run_equals_one_without_the_bad_batches(kind, with_closure):
    model, good = Net(), sound(20)
    reference = copy.deepcopy(model)
    plain = kind(reference.parameters(), lr=0.003)
    train(reference, plain, good)
    optimizer, mon = watched(model, kind, on_nonfinite="skip", on_spike="skip")

    def evaluate(x, y):
        optimizer.zero_grad(set_to_none=False)
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    with pytest.warns(hx.Notice, match="not applied") as told:  # noqa: PT031
        for x, y in [batch(0), *good[:15], (good[0][0], good[0][1] * 500), batch(1), *good[15:]]:
            closure = functools.partial(evaluate, x, y)
            optimizer.step(closure) if with_closure else (closure(), optimizer.step())
    assert_identical(everything(model, optimizer), everything(reference, plain))
    found = [(each.kind, each.step, each.skipped) for each in mon.incidents]
    assert found == [("nonfinite", 0, True), ("spike", 16, True), ("nonfinite", 17, True)]
    assert [each.filename for each in told] == [__file__] * 2


def test_other_monitors_see_no_update():
    model = Net()
    optimizer, _ = watched(model, on_nonfinite="skip")
    other = hx.watch(model, optimizer=optimizer, at=("param_grad", "param_update"))
    train(model, optimizer, [batch(), batch(0), batch()])
    assert other.history("fc1.bias", "param_update")["step"].tolist() == [0, 2]
    assert other.history("fc1.bias", "param_grad")["nan"].tolist() == [0, 16, 0]


def test_a_long_row_is_an_error():
    model = Net()
    optimizer, _ = watched(model, on_nonfinite="skip")
    train(model, optimizer, [*[batch(0)] * 20, batch(), *[batch(0)] * 20])
    with pytest.raises(FloatingPointError, match="20 steps in a row"):
        train(model, optimizer, [batch(0)])
    assert all(each.isfinite().all() for each in model.parameters())


def test_spoilt_running_statistics_are_named():
    model = Net(middle=nn.BatchNorm1d(16))
    (told,) = train(model, watched(model, on_nonfinite="skip")[0], [batch(), batch(0)])
    assert "middle.running_mean" in told


def test_what_cannot_be_skipped_is_refused():
    with pytest.raises(ValueError, match="optimizer="):
        hx.watch(Net(), on_spike="skip")
    with pytest.raises(ValueError, match="LBFGS"):
        watched(Net(), torch.optim.LBFGS, on_nonfinite="skip")
    with pytest.raises(ValueError, match="on_spike to be one of"):
        hx.watch(Net(), on_spike="ignore")
    with pytest.raises(TypeError, match="explain"):
        hx.watch(Net(), explain="no")
