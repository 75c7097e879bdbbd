"""What a load does to the model and its optimizer."""

import argparse
import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import pyhookext as hx
from tests.checkpoints import making
from tests.checkpoints.making import (
    assert_refused,
    assert_same,
    net,
    prefixed,
    put,
    saved,
    small,
    tied,
    trained,
)

FAULTS = {
    r"head.bias: shape \(3,\) in the checkpoint, \(2,\) in the model": torch.zeros(3),
    "head.bias: str in the checkpoint": "text",
    "head.bias: no values": torch.zeros(2, device="meta"),
    "head.bias: torch.complex64": torch.zeros(2, dtype=torch.cfloat),
    "head.bias: torch.sparse_coo": torch.zeros(2).to_sparse(),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_last_tensor_stops_the_first(message, strict):
    source, model = small(), small()
    state = {"optimizer": trained(source, lr=0.5).state_dict()}
    state["model"] = {**source.state_dict(), "head.bias": FAULTS[message]}
    assert_refused(model, state, message, strict=strict, optimizer=trained(model))


def test_strict_and_the_report():
    source, model = small(), small()
    state = prefixed("module.", source.state_dict())
    state["module.heads.bias"] = state.pop("module.head.bias")
    assert_refused(model, state, "Did you mean 'module.heads.bias' for 'head.bias'")
    report = hx.load_checkpoint(model, state, strict=False)
    assert (report.missing, report.unexpected) == (["head.bias"], ["module.heads.bias"])
    assert report.loaded == list(source.state_dict())[:-1]
    assert report.renamed == {f"module.{key}": key for key in report.loaded}


def test_report_stays_short_and_printable():
    model = net(blocks=nn.Sequential(*(nn.Linear(1, 1) for _ in range(300))), head=nn.Linear(1, 1))
    state = {f"extra{i}\x1b[2J.w": torch.zeros(1) for i in range(500)}
    text = str(hx.load_checkpoint(model, {**state, "head.bias": torch.zeros(1)}, strict=False))
    assert "blocks.* (600 keys" in text
    assert len(text.splitlines()) < 20
    assert "\x1b" not in text


def test_parameters_keep_their_identity_and_dtype():
    source, model = small(), small().half()
    parameters, state = list(model.parameters()), source.state_dict()
    # This leaves a mark in the state dict that makes torch's next load assign too.
    small().load_state_dict(state, assign=True)
    assert "torch.float32 to torch.float16" in str(hx.load_checkpoint(model, state))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same(model, source.half())


def test_a_checkpoint_that_was_read_is_a_source():
    source, model = small(), small()
    data = saved({"a": {"b": source.state_dict()}, "o": trained(source).state_dict(), "epoch": 2})
    ckpt = hx.read_checkpoint(io.BytesIO(data))
    assert hx.load_checkpoint(model, ckpt, optimizer=trained(model)).extras == {"epoch": 2}
    assert_same(model, source)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_stored_once(device, tmp_path):
    source = tied()
    safetensors.torch.save_model(source, tmp_path / "a")
    with torch.device(device):
        model = tied()
    report = hx.load_checkpoint(model, tmp_path / "a")
    assert (report.loaded, report.missing) == (["embed.weight", "out.weight"], [])
    assert model.out.weight is model.embed.weight
    assert_same(model, source)


def test_tied_weights_that_differ_in_the_file():
    state = {"embed.weight": torch.zeros(5, 3), "out.weight": torch.ones(5, 3)}
    assert "tied in the model but differ" in str(hx.load_checkpoint(tied(), state))


def test_meta_model():
    def build():
        model = net(body=small(), rnn=nn.LSTM(2, 2))
        model.register_buffer("cache", torch.zeros(2), persistent=False)
        model.body.head.bias.requires_grad_(False)
        return model

    source, model = build(), build().to("meta")
    state = {"model": source.state_dict(), "optimizer": trained(source).state_dict()}
    optimizer = torch.optim.Adam(model.parameters())
    report = hx.load_checkpoint(model, io.BytesIO(saved(state)), optimizer=optimizer)
    assert "Still on the meta device, with no values: 'cache'" in str(report)
    assert not model.body.head.bias.requires_grad
    making.step(model, optimizer)
    again = torch.optim.Adam(source.parameters())
    again.load_state_dict(state["optimizer"])
    making.step(source, again)
    x = torch.randn(4, 3)
    assert torch.equal(model(x)[0], source(x)[0])


def test_lazy_model():
    source, model = nn.Linear(3, 2), nn.LazyLinear(2)
    hx.load_checkpoint(model, prefixed("module.", source.state_dict()))
    assert_same(model, source)


def test_nothing_loaded_is_a_view_of_the_file(tmp_path):
    source, model = Stateful(), Stateful().to("meta")
    saving = trained(source)
    state = {"model": source.state_dict(), "optimizer": saving.state_dict(), "loss": torch.ones(2)}
    path, optimizer = put(tmp_path, saved(state)), torch.optim.Adam(model.parameters())
    report = hx.load_checkpoint(model, path, optimizer=optimizer)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(model, source)
    assert_same(optimizer.state_dict()["state"], saving.state_dict()["state"])
    assert_same(report.extras, {"loss": torch.ones(2)})


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.history = {"seen": torch.randn(3)}

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


def test_extra_state_of_a_whole_model():
    data = saved(net(fc=Stateful()))
    assert_refused(net(fc=Stateful()), io.BytesIO(data), "_extra_state cannot be recovered")
    report = hx.load_checkpoint(net(fc=Stateful()), io.BytesIO(data), strict=False)
    assert "_extra_state cannot be recovered" in str(report)


def test_extra_state_of_an_unknown_class():
    source = Stateful()
    source.history = argparse.Namespace()
    assert_refused(Stateful(), io.BytesIO(saved(source.state_dict())), "argparse.Namespace")


def test_load_hooks_fire_once():
    model, calls = small(), []
    model.head.register_load_state_dict_pre_hook(lambda _, state, *__: calls.append(list(state)))
    model.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    hx.load_checkpoint(model, prefixed("module.", small().state_dict()))
    assert calls == [["head.weight", "head.bias"], "after"]


def migrate(module, state, prefix, *_):
    if f"{prefix}offset" in state:
        state[f"{prefix}bias"] = state.pop(f"{prefix}offset")


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: nn.DataParallel(m).cpu()])
def test_a_hook_may_migrate_keys(wrap):
    source, model = small(), small()
    model.head.register_load_state_dict_pre_hook(migrate)
    state = prefixed("model.", source.state_dict())
    bias = state.pop("model.head.bias")
    assert_refused(wrap(model), {**state, "model.head.shift": bias}, "model.head.shift")
    assert_refused(wrap(model), {**state, "model.head.bias": torch.zeros(7)}, r"shape \(7,\)")
    assert_refused(wrap(model), {**state, "model.head.offset": torch.zeros(7)}, "head.bias")
    report = hx.load_checkpoint(wrap(model), {**state, "model.head.offset": bias})
    assert (len(report.loaded), report.missing, report.unexpected) == (9, [], [])
    assert_same(model, source)


@pytest.mark.parametrize("strict", [True, False])
def test_hooks_on_a_meta_model(strict):
    source, model = small(), small().to("meta")
    model.head.register_load_state_dict_pre_hook(migrate)
    model.head.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    state = source.state_dict()
    state["head.offset"] = state.pop("head.bias")
    del state["head.weight"]
    with pytest.raises(hx.Error, match=r"head\.other"):
        hx.load_checkpoint(model, {**state, "head.other": torch.ones(1)})
    assert hx.placement(model).devices == [torch.device("meta")]
    assert "head.weight" not in hx.load_checkpoint(model, state, strict=strict).loaded
    assert torch.equal(model.head.bias, source.head.bias)
    assert model.head.weight.is_meta


def test_a_hook_that_raises_changes_nothing():
    model = small()
    model.head.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    before = making.copied(model)
    with pytest.raises(ZeroDivisionError):
        hx.load_checkpoint(model, small().state_dict())
    assert_same(model, before)


def test_remap_on_load():
    source, model = small(), small()
    state = nn.DataParallel(source).cpu().state_dict()
    keys = list(state)
    hx.remap_on_load(model)
    handle = hx.remap_on_load(model)
    twin = copy.deepcopy(model)
    assert model.load_state_dict(state) == ([], [])
    assert_same(model, source)
    assert list(state) == keys
    assert not torch.equal(twin.head.bias, source.head.bias)
    twin.load_state_dict(state)
    assert_same(twin, source)

    assert model.load_state_dict({**state, "module.x": torch.ones(1)}, False) == ([], ["x"])
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict({**state, "module.x": torch.ones(1)})
    with pytest.raises(hx.Error, match="no key that matches"):
        model.load_state_dict({"x": torch.ones(1)}, strict=False)

    handle.remove()
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)
    assert not model._load_state_dict_pre_hooks


def test_remap_on_load_through_a_parent():
    source, model = small(), small()
    with hx.remap_on_load(model):
        net(model=model).load_state_dict(prefixed("model._orig_mod.", source.state_dict()))
    assert_same(model, source)


@pytest.mark.needs_cuda
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("old", "new"), [(-1, "cpu"), (-1, 0), ("cpu", 0), (0, -1)])
def test_between_real_devices(old, new, fused, tmp_path):
    old, new = (
        hx.resolve_device(torch.cuda.device_count() - 1 if d == -1 else d) for d in (old, new)
    )
    source, model = small().to(old), small().to(new)
    state = {"optimizer": trained(source, fused=True).state_dict(), "model": source.state_dict()}
    path, optimizer = put(tmp_path, saved(state)), torch.optim.Adam(model.parameters(), fused=fused)
    hx.load_checkpoint(model, path, optimizer=optimizer)
    assert_same(model, hx.move(source.state_dict(), new))
    assert_same(hx.read_checkpoint(path, map_location={old.type: new}).state_dict, model)
    assert hx.placement(model, optimizer).devices == [new]
    assert optimizer.state[model.head.bias]["step"].device.type == (new.type if fused else "cpu")
    making.step(model, optimizer)

    hx.save_checkpoint(model, path, optimizer=optimizer)
    assert hx.read_checkpoint(path).devices == ["cpu"]
    assert model.head.bias.device == new
