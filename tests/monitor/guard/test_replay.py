"""`explain=True` finds the cause of a step that is not recorded, and leaves no sign of it."""

import copy
import gc
import math
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyhookext as hx
from pyhookext.monitor.guard import incident_list, kept_calls
from tests.incidents.making import (
    BATCH,
    Net,
    assert_identical,
    batch,
    everything,
    sound,
    train,
    watched,
)
from tests.replicas import Machine
from tests.support import Apply, hook_count


def marked(sample):
    """A batch for `Fragile`, which fails on that sample."""
    x, y = batch()
    x[sample, 0] = 0
    return x, y


class Fragile(nn.Module):
    def __init__(self, backward=False):
        super().__init__()
        self.net, self.scale = Net(middle=nn.Identity()), nn.Parameter(torch.ones(8))
        self.features = Apply(lambda x: x.square().sqrt() if backward else x.abs().log())

    def forward(self, x, *, shift=None):
        return self.net(self.features(x * self.scale)) + (0 if shift is None else shift)


def summary(incident):
    return incident.step, incident.phase, incident.name, incident.op, incident.samples


@pytest.mark.parametrize("explain", [True, False])
def test_each_phase(explain):
    def first(model, faulty, spoil=lambda: None):
        optimizer, mon = watched(model, on_nonfinite="warn", explain=explain)
        train(model, optimizer, sound(3))
        spoil()
        (told,) = train(model, optimizer, [faulty, batch(), batch()])
        (incident,) = mon.incidents
        assert told.startswith(str(incident))
        assert ("explain=True" in told) is not explain
        assert mon.report().incidents == mon.incidents
        return summary(incident)

    def expected(phase, *details):
        return (3, phase, *(details if explain else (None, None, ())))

    assert first(Net(), batch(7)) == expected("input", None, None, (7,))
    assert first(Fragile(), marked(4)) == expected("forward", "features", "log", (4,))
    backward = expected("backward", "features", "sqrt_backward", (4,))
    assert first(Fragile(backward=True), marked(4)) == backward
    x, y = batch()
    y[9] = math.nan
    assert first(Net(), (x, y)) == expected("loss", None, None, (9,))
    model = Net()
    spoil = lambda: model.fc2.weight.data.fill_(math.nan)  # noqa: E731
    assert first(model, batch(), spoil) == (3, "weights", "fc2", None, ())


class Spoiling(torch.optim.SGD):
    steps = 0

    def step(self):
        super().step()
        self.steps += 1
        if self.steps == 3:
            self.param_groups[0]["params"][2].data[0, 0] = math.inf


def test_the_update():
    model = Net()
    optimizer, mon = watched(model, Spoiling, explain=True)
    train(model, optimizer, sound(5))
    assert [summary(each) for each in mon.incidents] == [(2, "update", "fc2.weight", None, ())]

    # Too large to be read around each update.
    model = nn.Linear(8, 2**17, bias=False).half()
    optimizer, mon = watched(model, on_nonfinite="raise")
    with pytest.raises(FloatingPointError, match="eps") as caught:  # noqa: PT012
        for _ in range(2):
            model(torch.ones(1, 8).half())[0, 0].backward()
            optimizer.step()
    assert summary(caught.value.incident) == (0, "update", "weight", None, ())
    model(torch.ones(1, 8).half())[0, 0].backward()
    with pytest.raises(FloatingPointError) as caught:
        optimizer.step()
    assert caught.value.incident.phase == "weights"


def test_a_model_that_takes_nan_and_a_parameter_that_is_a_mask():
    model = nn.Sequential(Apply(torch.nan_to_num), Fragile())
    model.register_parameter("mask", nn.Parameter(torch.tensor([0, -math.inf])))
    x, y = marked(4)
    x[1, 1], model[0].function = math.nan, lambda x: x.nan_to_num(1)
    for explain in (False, True):
        optimizer, mon = watched(model, on_nonfinite="skip", explain=explain)
        train(model, optimizer, [batch(2), batch(3), (x, y)])
        assert [(each.step, each.phase) for each in mon.incidents] == [(2, "forward")]


class Stateful(nn.Module):
    """Fails where dropout strikes, and has state of every kind."""

    def __init__(self):
        super().__init__()
        self.net = Net(middle=nn.Sequential(nn.BatchNorm1d(16), nn.Sigmoid()))
        self.calls, self.seen, self.dropout = 0, [], 0.0

    def forward(self, x):
        self.calls += 1
        self.seen.append(random.random())
        kept = F.dropout(torch.ones(len(x), 1), self.dropout)
        self.dropped = tuple((kept[:, 0] == 0).nonzero()[:, 0].tolist())
        return self.net(x.mul_(2)) / kept


def test_a_replay_has_the_same_random_numbers_and_changes_nothing():
    def run(**options):
        torch.manual_seed(3)
        random.seed(3)
        model, hooked = Stateful(), []
        model.net.fc1.weight.register_hook(hooked.append)
        optimizer, mon = watched(model, every=1, on_nonfinite="skip", **options)
        train(model, optimizer, sound(2))
        model.dropout = 0.3
        train(model, optimizer, sound(1))
        dropped, state, model.dropout = model.dropped, everything(model, optimizer), 0.0
        train(model, optimizer, sound(1))
        figures = [mon.history(name, at) for name in mon for at in ("output", "grad_output")]
        rest = model.calls, model.seen, len(hooked), random.random(), torch.get_rng_state()
        return mon, dropped, [state, figures, rest]

    mon, dropped, after = run(explain=True)
    assert summary(mon.incidents[0]) == (2, "forward", "", "div", dropped)
    assert_identical(after, run()[2])


@pytest.mark.parametrize("backward", [False, True])
def test_the_micro_batch_at_fault(backward):
    model = Fragile(backward)
    optimizer, mon = watched(model, on_nonfinite="raise", explain=True)
    with torch.no_grad():
        model(batch(0)[0])
    reused = torch.empty(BATCH, 8)
    for x, y in (batch(), faulty := marked(6), batch()):
        F.mse_loss(model(reused.copy_(x), shift=y), y).backward()
    with pytest.raises(FloatingPointError, match="sample 6 of 12, in micro-batch 1") as caught:
        optimizer.step()
    assert caught.value.incident is mon.incidents[0]
    assert_identical(mon.incidents[0].inputs, {"x": faulty[0], "shift": faulty[1]})


def test_autocast_and_a_scaler():
    model, scaler = Net(middle=nn.Identity()), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer, mon = watched(model, scaler=scaler, on_nonfinite="skip", explain=True)
    with pytest.warns(hx.Notice, match="65,504"):  # noqa: PT031
        for x, y in [*sound(25), batch(3, 1e6), *sound(2)]:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**19
    assert [(x.step, x.phase, x.name, x.samples) for x in mon.incidents] == [
        (25, "forward", "fc1", (3,))
    ]


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_code(whole_step):
    torch.compiler.reset()
    model = Fragile()
    optimizer, mon = watched(model, on_nonfinite="skip", explain=True)
    function = (lambda x: model(x + 0, shift=x[:, :4])) if whole_step else model
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    train(compiled, optimizer, [batch(), marked(2), batch()])
    assert [summary(each) for each in mon.incidents] == [(1, "forward", "features", "log", (2,))]


def test_data_parallel_counts_through_the_whole_batch(monkeypatch):
    model = Machine("cpu", monkeypatch).wrap(Fragile(), [0, 1, 2])
    optimizer, mon = watched(model, on_nonfinite="skip", explain=True)
    train(model, optimizer, [batch(), marked(9)])
    assert summary(mon.incidents[0]) == (1, "forward", "features", "log", (9,))
    assert "sample 9 of 12" in str(mon.incidents[0])


def test_parts_that_are_called_directly():
    model = nn.Sequential(Fragile(), nn.Linear(4, 4))
    optimizer, mon = watched(model, on_nonfinite="skip", explain=True)
    train(lambda x: model[1](model[0](x)), optimizer, [batch(), marked(2)])
    assert summary(mon.incidents[0]) == (1, "forward", "0.features", "log", (2,))
    train(lambda x: model[1](model[0](x).log()), optimizer, sound(1))
    assert mon.incidents[1].phase is None
    assert "The input of '1' held" in str(mon.incidents[1])


@pytest.mark.parametrize("how", ["stayed finite", "ZeroDivisionError"])
@pytest.mark.parametrize("through_parts", [False, True])
def test_a_replay_that_fails_says_so(how, through_parts):
    factors = iter([1, math.nan, 1] if how == "stayed finite" else [1, math.nan])
    model = Net(lambda x: x * (next(factors, 0) or 1 / 0))
    outer = nn.ModuleList([model]) if through_parts else model
    optimizer, mon = watched(outer, on_nonfinite="skip", explain=True)
    train(model, optimizer, sound(2))
    assert summary(mon.incidents[0]) == (1, None if through_parts else "forward", None, None, ())
    assert how in str(mon.incidents[0])


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def test_odd_arguments_cost_only_the_replay():
    model = Apply(lambda given: model.fc(given[0].to_dense() if given[0].is_sparse else given[0]))
    model.fc = nn.Linear(8, 4)
    optimizer, mon = watched(model, on_nonfinite="skip", explain=True)
    x, y = batch(3)
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    given = [Pair(x, y), [x.to_sparse()], [x, nested], {0: x, "rest": (object(), len, nested)}]
    train(model, optimizer, [(each, y) for each in given])
    assert [each.phase for each in mon.incidents] == ["input"] * 4
    assert "could not be copied" in str(mon.incidents[0])
    assert mon.incidents[2].samples == mon.incidents[3].samples == (3,)


def test_incidents_reach_the_log_the_report_and_a_resumed_run(tmp_path):
    model = Fragile()
    optimizer, mon = watched(model, on_nonfinite="skip", explain=True, log=tmp_path / "run")
    train(model, optimizer, [x for n in range(BATCH) for x in (batch(), marked(n))])
    mon.report().save(tmp_path / "report.json")
    resumed = hx.watch(Fragile())
    resumed.load_state_dict(mon.state_dict())
    mon.close()
    assert [each.samples for each in mon.incidents] == [(n,) for n in range(BATCH)]
    for other in (resumed, hx.open_run(tmp_path / "run"), hx.open_run(tmp_path / "report.json")):
        assert other.incidents == mon.incidents
    assert len(list((tmp_path / "run/incidents").iterdir())) == 10
    saved = torch.load(tmp_path / "run/incidents/step-3-nonfinite.pt", weights_only=True)
    assert_identical(saved["args"], mon.incidents[1].inputs)
    with pytest.raises(RuntimeError, match="explain=True"):
        resumed.incidents[0].save(tmp_path / "none.pt")
    mon.reset()
    assert mon.incidents == mon.report().incidents == ()


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(incident_list, "MOST_BYTES", 15_000)
    monkeypatch.setattr(incident_list, "_MOST_OF_A_KIND", 5)
    monkeypatch.setattr(kept_calls, "_SPARE_BYTES", 10 * BATCH * 8 * 4)
    model = Net()
    optimizer, mon = watched(model, on_nonfinite="skip", explain=True)
    train(model, optimizer, [batch(0), batch()] * 7)
    assert [each.inputs is not None for each in mon.incidents] == [True] * 2 + [False] * 3

    def copies():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.shape == (BATCH, 8) for x in gc.get_objects())

    before = copies()
    for gradients, most in ((False, 1), (True, 14)):
        with torch.set_grad_enabled(gradients):
            for _ in range(50):
                model(batch()[0])
        assert 0 < copies() - before <= most


def test_copies_closing_and_collection():
    model = nn.Sequential(nn.Linear(8, 4))
    optimizer, model.mon = watched(model, on_nonfinite="skip", explain=True)
    train(model, optimizer, [batch(), batch(1)])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(batch()[0]).sum().backward()
        twin.mon.step()
        assert twin.mon["0"].count == BATCH * 4
    assert pickle.loads(pickle.dumps(model.mon.incidents)) == model.mon.incidents
    model.mon.close()
    assert hook_count(model) == 0

    model = nn.Linear(8, 4)
    optimizer, _ = watched(model, on_nonfinite="skip", explain=True)
    train(model, optimizer, [batch(), batch(1)])
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
