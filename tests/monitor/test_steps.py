import copy
import pickle

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reference import assert_figures, assert_stats, values_of
from tests.replicas import HARDWARE
from tests.support import Apply, mlp

PARAMETER_ATS = ("param", "param_grad", "param_update")


def assert_history(history, expected):
    """`expected` maps each recorded step to the tensors of that step."""
    assert history["step"].tolist() == list(expected)
    for place, tensors in enumerate(expected.values()):
        assert_figures(lambda name, place=place: history[name][place].item(), values_of(*tensors))


@pytest.mark.parametrize("host_knows", [True, False])
def test_every_and_history(backend, host_knows):
    model, inputs = nn.Identity(), [torch.randn(2, 50) + n for n in range(12)]
    mon = hx.watch(model, every=3, history=3)
    for pair in inputs:
        # As in the replay of a CUDA graph, the op is launched and the device must decide.
        mon._recorder.paused &= host_knows
        model(pair[0]), model(pair[1])
        mon.step()
    assert_stats(mon[""], *inputs[::3])
    for source in (mon, mon.report()):
        assert_history(source.history(""), {step: [inputs[step]] for step in (3, 6, 9)})


def test_paused_passes_are_left_out():
    model, x = nn.Tanh(), torch.zeros(4, requires_grad=True)
    mon = hx.watch(model)
    mon.pause()
    left_out = model(x + 1)
    mon.resume()
    (2 * model(x) + left_out).sum().backward()
    assert_stats(mon[""], x)
    assert_stats(mon.at("grad_output")[""], x + 2)


def test_sites_that_come_late_or_skip_steps(backend):
    mon, x = hx.watch(nn.Identity(), every=2), torch.randn(5)
    for step in range(45):
        for late in range(step // 2):
            if (step + late) % 3:
                mon.tap(f"tap{late}", x + step)
        mon.step()
    for late in range(21):
        steps = [step for step in range(2 * late + 2, 45, 2) if (step + late) % 3]
        assert_history(mon.history(f"tap{late}"), {step: [x + step] for step in steps})


@pytest.mark.parametrize("device", HARDWARE)
def test_one_op_per_step_and_one_transfer_per_report(device):
    model = nn.Sequential(*(nn.Identity() for _ in range(50)))
    mon = hx.watch(model)
    for n in range(100):
        mon.tap(str(-n - 1), model(torch.ones(1, device=device)))
    mon.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        mon.step()
    assert [each.name for each in profile.events() if "::" in each.name] == ["pyhookext::end_step"]

    class Transfers(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.Tensor.cpu and not args[0].is_cpu
            return function(*args, **(kwargs or {}))

    with Transfers() as transfers:
        assert len(mon.report()) == 150
    assert transfers.count == (device == "cuda")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight, self.gain = self.first.weight, nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.gain * self.second(self.first(x).tanh())


@pytest.mark.parametrize("driver", ["optimizer", "closure", "by hand"])
def test_parameters_as_the_optimizer_uses_them(driver):
    model = Tied()
    optimizer, weight = torch.optim.Adam(model.parameters(), lr=0.1), model.first.weight
    mon = hx.watch(model, at=PARAMETER_ATS, optimizer=None if driver == "by hand" else optimizer)
    expected = {at: {} for at in PARAMETER_ATS}

    def accumulate_and_clip():
        optimizer.zero_grad()
        for _ in range(3):
            model(torch.randn(5, 4)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    for step in range(3):
        before = weight.detach().clone()
        if driver == "closure":
            optimizer.step(closure=accumulate_and_clip)
        else:
            accumulate_and_clip()
            optimizer.step()
        if driver == "by hand":
            mon.step()
        expected["param"][step] = [weight.detach().clone() if driver == "by hand" else before]
        expected["param_grad"][step] = [weight.grad.clone()]
        expected["param_update"][step] = [weight.detach() - before]

    assert list(mon) == ["gain", "first.weight", "first.bias", "second.bias"]
    for at in PARAMETER_ATS:
        assert_history(mon.history("first.weight", at), expected[at])
    with pytest.raises(KeyError, match=r"closest names are .*'first\.weight'"):
        mon["first"]
    mon.close()
    assert not optimizer._optimizer_step_pre_hooks


def test_lbfgs_ends_one_step_per_call():
    model, x = mlp(), torch.randn(4, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
    mon = hx.watch(model, "fc1", optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert mon.history("fc1")["step"].tolist() == [0, 1]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_scaler_is_taken_out_and_raises_no_false_alarm(backend, fused, unscale_first):
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.half().float()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
    at = ("grad_output", "param_grad")
    mon = hx.watch(model, "0", at=at, optimizer=optimizer, scaler=scaler, on_nonfinite="raise")
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(3, 4)).sum()).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    assert scaler.get_scale() == 2**15
    history = mon.history("0")
    assert history["step"].tolist() == [0, 1, 2, 3]
    assert history["posinf"].tolist() == [12, 12, 0, 0]
    assert history["mean"][2:].tolist() == [1, 1]
    assert mon.history("0.bias", "param_grad")["mean"][-2:].tolist() == [3, 3]
    assert mon["0"].quantile(0.5) == 1
    assert mon.first_nonfinite() is None

    twin = pickle.loads(pickle.dumps(scaler))
    assert twin.get_scale() == 2**15
    mon.close()
    assert "update" not in vars(scaler)


def test_a_sink_gets_each_recorded_step_alone():
    sent, model, inputs = {}, nn.Identity(), torch.randn(5, 100)
    mon = hx.watch(model, every=2, to=sent.__setitem__)
    for step, x in enumerate(inputs):
        if step == 3:
            mon.reset()
        model(x)
        mon.step()
    assert list(sent) == [0, 2, 4]
    for step, sites in sent.items():
        assert_stats(sites["", "output"], inputs[step])


def test_writes_that_the_host_did_not_see_are_found_after_a_reset():
    model, x = nn.Identity(), torch.randn(5)
    mon = hx.watch(model)
    model(-x)
    (recorded,) = mon._recorder.find([("", "output")])
    mon.reset()
    recorded.buffers.add(x, 1)  # What the replay of a CUDA graph does.
    assert_stats(mon[""], x)


def test_a_model_that_holds_its_monitor_can_be_copied():
    model, x = mlp(), torch.randn(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.mon = hx.watch(model, "fc1", at=("output", "param"), optimizer=optimizer)
    model(-x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.ones_(twin.fc1.bias)
        output = twin.fc1(x)
        twin.mon.step()
        assert_stats(twin.mon["fc1"], output)
        assert twin.mon.at("param")["fc1.bias"].mean == 1
    assert model.mon["fc1"].count == 32


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"history": -1},
        {"on_nonfinite": "stop"},
        {"channel_dim": "last"},
        {"optimizer": [1]},
        {"scaler": 2.0},
    ],
)
def test_bad_arguments_leave_no_hook(options):
    model = mlp()
    with pytest.raises(hx.Error, match="Expected"):
        hx.watch(model, **options)
    assert not model.fc1._forward_hooks


@pytest.mark.slow
def test_sampling_recompiles_nothing():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, counter, masks = mlp(), CompileCounterWithBackend("aot_eager"), torch.rand(7, 6) < 0.6
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    mon = hx.watch(compiled, "fc2", every=3, optimizer=(sgd := torch.optim.SGD(model.parameters())))
    outputs = []
    for mask in masks:
        mon.mask(mask)
        output = compiled(torch.randn(6, 8))
        mon.mask(None)
        output.square().sum().backward()
        sgd.step()
        outputs.append(output[mask])
    assert counter.frame_count == 1
    assert_history(mon.history("fc2"), {n: [outputs[n]] for n in (0, 3, 6)})
    assert_history(mon.history("fc2", "grad_output"), {n: [2 * outputs[n]] for n in (0, 3, 6)})


@pytest.mark.parametrize("history", [2**63 - 1, 10**13])
def test_a_history_that_cannot_fit_is_refused_at_the_call(history):
    with pytest.raises(hx.Error, match="Lower history="):
        hx.watch(mlp(), history=history)


def test_histogram_every(backend):
    model, inputs = nn.Identity(), [torch.randn(400).relu() * (n + 1) for n in range(9)]
    mon = hx.watch(model, every=2, histogram_every=2)
    for x in inputs:
        model(x)
        mon.step()
    binned = torch.cat(inputs[::4])
    for stats in (mon[""], mon.report()[""]):
        assert_figures(lambda name, stats=stats: getattr(stats, name), values_of(*inputs[::2]))
        assert stats.histogram.counts.equal(hx.stats(binned).histogram.counts)
        assert stats.quantile(0.8) == pytest.approx(float(binned.quantile(0.8)), rel=0.016)
        assert stats.quantile(0.3) == stats.underflow(torch.float32) == 0


def test_pause_as_a_block():
    model = nn.Identity()
    mon = hx.watch(model)
    with mon.pause():
        with mon.pause():
            model(torch.ones(1))
        model(torch.ones(2))
    model(torch.ones(4))
    assert mon[""].count == 4


@pytest.mark.parametrize("history", [100, 2])
@pytest.mark.parametrize("without", [torch.no_grad, torch.inference_mode])
def test_validation_is_no_part_of_a_training_step(without, history):
    model = Apply(lambda x: model.head(torch.no_grad()(model.frozen)(x)))
    model.frozen, model.head = nn.Tanh(), nn.Linear(8, 1)
    optimizer, sent = torch.optim.SGD(model.parameters()), {}
    mon = hx.watch(model, optimizer=optimizer, history=history, to=sent.__setitem__)
    for step in range(4):
        if step in (0, 3):
            with without():
                model(torch.randn(100, 8))
        model(torch.randn(2, 8)).sum().backward()
        optimizer.step()
    assert mon.history("head")["count"].tolist() == [2, 2, 2, 2][-history:]
    assert mon.history("frozen")["count"].tolist() == [16, 16, 16, 16][-history:]
    assert [each["head", "output"].count for each in sent.values()] == [2, 2, 2, 2]
    assert mon["head"].count == mon.report()["head"].count == 208

    with without():
        for tokens in (5, 6):
            model(torch.randn(tokens, 8))
            mon.step()
    assert mon.history("head")["count"][-2:].tolist() == [5, 6]
