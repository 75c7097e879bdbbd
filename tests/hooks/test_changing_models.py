"""A model that changes after attaching is followed, or the observer says what happened."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import pyhookext as hx
from tests.replicas import Machine
from tests.support import Apply, hook_count, mlp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")


def assign(model):
    model.fc2 = nn.Linear(16, 4)


def delete_then_add(model):
    del model.fc2
    model.add_module("fc2", nn.Linear(16, 4))


def wrap(model):
    model.fc2 = nn.Sequential(model.fc2, nn.Tanh())


CHANGES = {
    "assigned": assign,
    "deleted and added": delete_then_add,
    "wrapped": wrap,
    "pruned": lambda model: prune.l1_unstructured(model.fc2, "weight", 0.5),
    "parametrized": lambda model: parametrizations.orthogonal(model.fc2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layers", [None, "fc2"])
def test_a_changed_layer_is_followed_under_its_name(observe, change, layers):
    model, x, outputs, inputs = mlp(), torch.randn(3, 8), [], []
    old = model.fc2
    with observe(model, layers, ("input", "output", "grad_output")) as seen:
        for n in range(2):
            if n:
                CHANGES[change](model)
            outputs.append(model(x))
            outputs[-1].square().sum().backward()
            inputs.append(nn.functional.linear(x, *model.fc1.parameters()).relu())
    seen.check_passes("fc2", "input", *inputs)
    seen.check_passes("fc2", "output", *outputs)
    seen.check_passes("fc2", "grad_output", *(2 * each for each in outputs))
    assert hook_count(model) == hook_count(old) == (change == "pruned")


def test_the_old_layer_is_left_alone_and_swapped_layers_keep_their_names(observe):
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.ReLU()), torch.randn(5)
    with observe(model, None) as seen:
        model[0], model[1] = model[1], model[0]
        old, model[2] = model[2], nn.Identity()
        model(x)
        old(x)
    seen.check("0", "output", x.sigmoid())
    seen.check("1", "output", x.sigmoid().tanh())
    seen.check("2", "output", x.sigmoid().tanh())


def test_new_layers_that_match_are_added(observe):
    model, x = nn.Sequential(nn.Sequential(nn.Tanh(), nn.Sigmoid())), torch.randn(5)
    with observe(model, ["0.0", nn.Sigmoid]) as seen:
        model.append(nn.Sequential())
        model[1].extend([nn.ReLU(), nn.Sigmoid()])
        output = model(x)
    assert seen.names() == {"0.0", "0.1", "1.1"}
    seen.check("1.1", "output", output)


def test_a_part_that_was_taken_out_is_not_followed():
    model, x = nn.Sequential(nn.Sequential(nn.Sequential())), torch.randn(5)
    model[0][0].append(nn.Tanh())
    with hx.capture(model, None) as acts:
        with pytest.warns(hx.Notice, match="'0.0.0'"):
            old, model[0] = model[0], nn.Sigmoid()
        old[0].append(nn.ReLU())
        assert hook_count(old) == 0
        model(x)
    assert list(acts) == ["0"]


def test_peft_wraps_a_layer_and_merges_it_again(observe):
    from peft import LoraConfig, get_peft_model

    model, x = mlp(), torch.randn(3, 8)
    config = LoraConfig(r=2, target_modules=["fc2"], init_lora_weights=False)
    with observe(model, None) as seen:
        adapted = get_peft_model(model, config)
        first = adapted(x)
        assert "fc2.lora_B.default" in seen.names()
        with pytest.warns(hx.Notice, match="taken out of the model") as told:
            adapted.merge_and_unload()
        second = model(x)
    seen.check_passes("fc2", "output", first, second)
    assert (len(told), hook_count(model)) == (1, 0)


def quantisable():
    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    model = nn.Sequential(stubs[0], nn.Linear(4, 4), nn.ReLU(), stubs[1]).eval()
    model.qconfig = quantization.default_qconfig
    return model


@pytest.mark.parametrize("fuse", [False, True])
def test_quantisation_carries_the_hooks_over(observe, fuse):
    def run(model):
        if fuse:
            quantization.fuse_modules(model, ["1", "2"], inplace=True)
        calibration = quantization.prepare(model, inplace=True)(x)
        return calibration, quantization.convert(model, inplace=True)(x)

    model, x = quantisable(), torch.randn(8, 4)
    expected = run(copy.deepcopy(model))
    with observe(model, ["1", "2", "3"], ("input", "output")) as seen:
        torch.testing.assert_close(run(model), expected, rtol=0, atol=0)
    seen.check_passes("3", "output", *expected)
    if seen.kind == "watch":
        assert {x.count for at in ("input", "output") for x in seen.observer.at(at).values()} == {
            64
        }
    assert hook_count(model) == 0


def test_a_change_without_an_assignment_is_found_when_a_pass_begins():
    model, x, events = nn.Sequential(nn.Tanh()), torch.randn(5), []
    with hx.capture(model, None) as acts, hx.hook(model, None, events.append):
        model.insert(0, nn.Sigmoid())
        model(x)
    expected = {"0": x.sigmoid(), "1": x.sigmoid().tanh()}
    torch.testing.assert_close(dict(acts), expected)
    torch.testing.assert_close({each.name: each.tensor for each in events}, expected)


def test_calls_that_were_missed_are_announced(observe):
    model = mlp()
    seen = observe(model, "fc1")
    model._modules["fc1"] = nn.Tanh()
    model.fc1(torch.ones(1))
    with pytest.warns(hx.Notice, match="'fc1'.* missed"):
        seen.observer.close()
    assert hook_count(model) == 0


def test_reading_a_capture_finds_such_a_change():
    model, x = mlp(), torch.ones(8)
    with hx.capture(model, "fc1") as acts:
        model(x)
        model._modules["fc1"] = nn.Tanh()
        with pytest.warns(hx.Notice, match="missed"):
            acts["fc1"]
        model.fc1(x)
        assert torch.equal(acts["fc1"], x.tanh())


@pytest.mark.parametrize("scripted", [False, True])
def test_a_layer_that_cannot_be_followed_says_why(observe, scripted):
    model, x = nn.Sequential(nn.Sequential(nn.Tanh())), torch.randn(5)
    reason = "TorchScript" if scripted else "taken out of the model"
    with observe(model, "0.0") as seen:
        with pytest.warns(hx.Notice, match=reason) as told:
            model[0] = nn.Sequential(torch.jit.script(nn.Tanh())) if scripted else nn.ReLU()
        model(x)
        seen.check_missing("0.0", "output", reason)
        model[0] = nn.Sequential(nn.Sigmoid())
        model(x)
    seen.check("0.0", "output", x.sigmoid())
    assert [each.category for each in told].count(hx.Notice) == 1


def test_under_data_parallel(observe, monkeypatch):
    model, x = nn.Sequential(nn.Identity(), nn.Identity()), torch.randn(7, 2)
    wrapper = Machine("cpu", monkeypatch).wrap(model, [0, 1, 2])
    with observe(wrapper, None) as seen:
        model[0] = Apply(functools.partial(torch.mul, 2))
        if seen.kind != "watch":
            model._modules["1"] = nn.Identity()
        wrapper(x)
    seen.check("0", "output", 2 * x)
    seen.check("1", "output", 2 * x)


@pytest.mark.slow
def test_under_compile(observe):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Tanh()), torch.randn(5)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with observe(compiled, None) as seen:
        compiled(x)
        model[0] = nn.Sigmoid()
        compiled(x)
    seen.check_passes("0", "output", x.tanh(), x.sigmoid())


def test_a_copied_observer_follows_the_copy():
    model, x = mlp(), torch.randn(8)
    model.acts = hx.capture(model, "fc2")
    twin = copy.deepcopy(model)
    assign(twin)
    outputs = [each(x) for each in (model, twin)]
    torch.testing.assert_close([model.acts["fc2"], twin.acts["fc2"]], outputs)
