"""Each finding on a model with that fault planted, and none on a model without."""

import math
import statistics

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reports.making import chain, watched
from tests.support import ALL_ATS, Apply, mlp


def batches(count=4, rows=64, scale=1.0):
    return [scale * torch.randn(rows, 8) for _ in range(count)]


def of_kind(report, kind):
    return [each for each in report.findings if each.kind == kind]


def only(report, kind, name, at="output"):
    (finding,) = of_kind(report, kind)
    assert (finding.name, finding.at) == (name, at)
    assert repr(name) in str(finding)
    assert str(finding) in str(report)
    return finding


def deep(depth, activation, gain=1.0):
    model = nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(8, 8), activation())))
    for layer in model[::2]:
        layer.weight.data *= gain
    return model


@pytest.mark.parametrize("histogram", [True, False, hx.Bins(4, -1, 1)])
def test_healthy_training_has_no_findings(histogram):
    model = chain(
        fc1=nn.Linear(8, 32), norm=nn.BatchNorm1d(32), act=nn.ReLU(), fc2=nn.Linear(32, 8)
    )
    model.append(nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())
    ats = (*ALL_ATS, "param", "param_grad", "param_update")
    mon = hx.watch(model, at=ats, optimizer=optimizer, histogram=histogram, channel_dim="auto")
    for x in batches(20):
        optimizer.zero_grad()
        (model(x) - x.tanh()).square().mean().backward()
        optimizer.step()
    assert mon.report().findings == ()
    assert str(mon.report()).startswith("No findings.")


def test_the_origin_of_nan_leads():
    model = chain(fc1=nn.Linear(8, 8), root=Apply(lambda x: (x + 50).sqrt()), fc2=nn.Linear(8, 8))
    data = [*batches(2), *batches(1, scale=1e6)]
    report = watched(model, data)
    finding = only(report, "nonfinite", "root")
    assert report.findings[0] is finding
    assert finding.figure == (model.fc1(data[2]) < -50).sum()
    assert "step 2" in str(finding)
    assert [(x.name, x.at) for x in finding.others] == [("fc2", "output"), ("fc1", "grad_output")]


def test_nan_that_begins_in_the_backward_pass():
    model = chain(fc=nn.Linear(8, 8), kink=Apply(lambda x: (0 * x).sqrt()))
    only(watched(model, batches()), "nonfinite", "fc", "grad_output")


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_a_deliberate_mask_is_no_finding(fill):
    masking = Apply(lambda x: x.masked_fill(torch.arange(8) > 4, fill))
    report = watched(chain(fc=nn.Linear(8, 8), mask=masking, soft=nn.Softmax(1)), batches())
    assert report.findings == ()


def test_a_scalers_overflow_and_small_gradients_are_no_finding():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**60, backoff_factor=2.0**-8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with hx.watch(model, optimizer=optimizer, scaler=scaler) as mon:
        for x in batches(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = 1e-7 * model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert mon.at("grad_output")["fc2"].posinf
    assert mon.at("grad_output")["fc2"].underflow(torch.float16) > 0.9
    assert mon.report().findings == ()


def test_a_dead_layer_stops_the_gradient():
    model = mlp()
    model.fc1.bias.data.fill_(-100)
    report = watched(model, batches(), channel_dim="auto")
    assert only(report, "dead", "act").figure == 1
    assert only(report, "vanishing_gradient", "fc1", "grad_output").figure == 0
    assert not of_kind(report, "dead_units")


def test_the_latest_steps_decide_what_is_dead():
    model, alive, dead = chain(act=nn.ReLU()), batches(20), [-torch.ones(64, 8)] * 4
    assert "since step 20" in str(only(watched(model, alive + dead), "dead", "act"))
    assert watched(model, dead * 30 + alive[:1]).findings == ()
    assert watched(model, alive + dead[:1]).findings == ()
    only(watched(model, dead, history=0), "dead", "act")


def test_steps_with_nan_neither_kill_nor_revive_a_layer():
    model, spoiled = chain(act=nn.ReLU()), [torch.tensor([math.nan, -1]).repeat(32)] * 4
    assert not of_kind(watched(model, batches() + spoiled), "dead")
    only(watched(model, [-torch.ones(64)] * 4 + spoiled), "dead", "act")


def test_zero_masks_and_integers_are_not_dead():
    model = chain(both=Apply(lambda x: (x, torch.zeros(99))), ids=Apply(lambda x: x[1].long()))
    assert watched(model, batches(), at="output").findings == ()


@pytest.mark.parametrize("kind", [nn.Tanh, nn.Sigmoid, nn.Hardtanh, nn.Hardsigmoid])
def test_saturation(kind):
    model, data = chain(act=kind(), fc=nn.Linear(8, 8)), batches(scale=30)
    outputs = kind()(torch.cat(data))
    centred = outputs if "tanh" in kind.__name__.lower() else 2 * outputs - 1
    exact = (centred.abs() > 31 / 32).double().mean().item()
    finding = only(watched(model, data), "saturated", "act")
    assert finding.figure == pytest.approx(exact, abs=0.005)
    data = batches(scale=1000)
    assert 0.5 < only(watched(model, data, histogram=False), "saturated", "act").figure <= 1
    assert watched(model, batches(scale=0.5)).findings == ()


@pytest.mark.parametrize(("count", "severity"), [(3, "note"), (12, "warning")])
def test_dead_units(count, severity):
    model = mlp()
    model.fc1.bias.data[2 : 2 + count] = -100
    finding = only(watched(model, batches(rows=256), channel_dim="auto"), "dead_units", "act")
    assert finding.channels == tuple(range(2, 2 + count))
    assert (finding.figure, finding.severity) == (count / 16, severity)
    assert not of_kind(watched(model, batches(1, rows=2), channel_dim="auto"), "dead_units")


def test_outlier_channels():
    model, data = chain(fc=nn.Linear(8, 32)), batches()
    model.fc.weight.data[7] *= 100
    finding = only(watched(model, data, channel_dim=-1), "outlier_channels", "fc")
    peaks = model(torch.cat(data)).abs().amax(0).detach()
    assert finding.channels == (7,)
    assert finding.figure == pytest.approx(float(peaks.max() / peaks.median()), rel=1e-4)
    model.fc.weight.data[20:] *= 100
    assert not of_kind(watched(model, data, channel_dim=-1), "outlier_channels")


@pytest.mark.parametrize(
    ("at", "first"), [("grad_output", "0"), ("grad_input", "1"), ("param_grad", "0.weight")]
)
def test_vanishing_gradients(at, first):
    report = watched(deep(12, nn.Sigmoid), batches(3), at=at)
    finding, norms = only(report, "vanishing_gradient", first, at), report.history
    last = "22.weight" if at == "param_grad" else "23"
    assert finding.figure == pytest.approx(
        float(norms(first)["l2"].median() / norms(last)["l2"].median())
    )
    assert finding.others


def test_gradients_that_explode_with_depth():
    report = watched(deep(8, nn.Identity, gain=10), batches(), at="grad_output")
    assert only(report, "exploding_gradient", "0", "grad_output").figure > 1e4


def test_gradients_that_explode_in_time():
    model, x = chain(fc=nn.Linear(8, 8)), torch.randn(64, 8)
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=10), []
    mon = hx.watch(model, at="grad_output", optimizer=optimizer)
    for _ in range(20):
        optimizer.zero_grad()
        output = model(x)
        output.square().mean().backward()
        norms.append(output.detach().double().norm().item())
        optimizer.step()
    finding = only(mon.report(), "exploding_gradient", "fc", "grad_output")
    assert finding.figure == pytest.approx(norms[-1] / statistics.median(norms[:10]), 1e-4)


@pytest.mark.parametrize(
    ("kind", "peak", "dtype"),
    [
        ("fp16_overflow", -70_000, torch.float32),
        ("fp16_overflow", 2**17, torch.bfloat16),
        ("fp16_overflow", 40_000, torch.float16),
        ("fp8_overflow", 500, torch.float32),
    ],
)
def test_overflow(kind, peak, dtype):
    x = torch.tensor([1, 2, peak], dtype=dtype)
    report = watched(chain(layer=nn.Identity()), [x], histogram=False)
    assert only(report, kind, "layer").figure == abs(peak)
    assert len(report.findings) == 1
    assert watched(chain(layer=nn.Identity()), [x.long()]).findings == ()


@pytest.mark.parametrize(
    ("kind", "scale", "dtype"),
    [("fp16_underflow", 2e-8, torch.float16), ("fp8_underflow", 7e-4, torch.float8_e4m3fn)],
)
def test_underflow_against_a_real_cast(kind, scale, dtype):
    (x,) = batches(1, rows=1000, scale=scale)
    lost = (x.to(dtype).float() == 0).double().mean().item()
    finding = only(watched(chain(layer=nn.Identity()), [x]), kind, "layer")
    assert finding.figure == pytest.approx(lost, abs=0.01)


def test_fp16_gradients_without_a_scaler_underflow():
    model = chain(fc=nn.Linear(8, 8))
    with hx.watch(model) as mon, torch.autocast("cpu", torch.float16):
        (1e-4 * model(torch.randn(64, 8)).float().square().mean()).backward()
    finding = only(mon.report(), "fp16_underflow", "fc", "grad_output")
    assert finding.severity == "warning"
    assert "GradScaler" in str(finding)


def test_sites_that_never_fired_are_grouped():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("used", "cut", "idle", "spare")})
    with hx.watch(model) as mon:
        model.used(model.cut(torch.randn(4, 8)).detach()).sum().backward()
    idle, cut = of_kind(mon.report(), "never_fired")
    assert (cut.name, cut.at, cut.others) == ("cut", "grad_output", ())
    assert [(x.name, x.at) for x in (idle, *idle.others)] == [
        ("idle", "output"),
        ("spare", "output"),
    ]
    assert "did not run" in str(idle)


def test_inference_is_no_finding_but_no_pass_at_all_is_one():
    model = mlp()
    mon = hx.watch(model)
    assert len(only(mon.report(), "never_fired", "fc1").others) == 2
    with torch.no_grad():
        model(torch.randn(64, 8))
    assert mon.report().findings == ()


def test_many_dead_layers_make_few_findings():
    model = nn.Sequential(*(nn.ReLU() for _ in range(50)))
    findings = watched(model, [-torch.ones(64)], at="output").findings
    assert [each.name for each in findings] == ["0", "1", "2"]
    assert str(findings[-1]).endswith("Also at 47 other sites.")


@pytest.mark.parametrize("history", [20, 1000])
def test_a_spike_stays_when_its_step_has_left_the_history(history):
    model, data = chain(fc=nn.Linear(8, 8), out=nn.Linear(8, 8)), batches(150)
    data[30] *= 20
    data[100] *= 10
    first, second = watched(model, data, history=history).findings
    assert [(x.kind, x.name, x.at, x.step) for x in (first, second)] == [
        ("spike", "", "input", step) for step in (30, 100)
    ]
    assert first.figure == pytest.approx(data[30].square().mean().sqrt().item(), rel=0.05)
    assert [each.name for each in first.others[:2]] == ["fc", "out"]


def test_a_spike_is_named_in_the_order_of_execution():
    model = nn.ModuleDict({"late": nn.Linear(8, 8), "early": nn.Linear(8, 8)})
    with hx.watch(model) as mon:
        for step, x in enumerate(batches(20)):
            model.late(model.early(x * (30 if step == 15 else 1)))
            mon.step()
    assert only(mon.report(), "spike", "early").step == 15


def test_a_lasting_change_of_level_is_no_spike():
    assert watched(chain(fc=nn.Linear(8, 8)), batches(20) + batches(20, scale=10)).findings == ()


def test_a_bad_target_shows_in_the_gradients():
    model = mlp()
    with hx.watch(model) as mon:
        for step, x in enumerate(batches(40)):
            (model(x) - (100 if step == 30 else 1)).square().mean().backward()
            mon.step()
    assert "targets" in str(only(mon.report(), "spike", "fc2", "grad_output"))


def test_nan_in_the_input_is_mentioned_and_an_incident_has_the_last_word():
    data = [*batches(2), torch.full((4, 8), math.nan)]
    sentence = str(only(watched(mlp(), data), "nonfinite", "fc1"))
    assert "own input was not finite" in sentence
    assert "explain=True" in sentence
    (finding,) = watched(mlp(), data, explain=True, every=50).findings
    assert (finding.kind, finding.name, finding.at, finding.step) == ("nonfinite", "", "input", 2)


def test_dropout_that_is_never_called_is_no_finding_and_advice_comes_last():
    model = nn.ModuleDict({"fc": nn.Linear(8, 8), "drop": nn.Dropout(), "idle": nn.ReLU()})
    with hx.watch(model, at="output") as mon:
        model.fc(1e3 * torch.randn(64, 8))
    found = [(each.kind, each.name, each.others) for each in mon.report().findings]
    assert found == [("never_fired", "idle", ()), ("fp8_overflow", "fc", ())]
