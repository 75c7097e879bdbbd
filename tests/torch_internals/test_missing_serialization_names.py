"""Checkpoints and devices look their private names up when they need them."""

import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.torch_internals import lookup
from pyhookext.torch_internals.serialization import adapts_on_load


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("name", ["torch._utils._rebuild_qtensor", "torch.storage.TypedStorage"])
def test_only_quantized_tensors_are_lost(name, tmp_path, monkeypatch):
    weight = torch.arange(4.0)
    quantized = torch.quantize_per_tensor(weight, 1.0, 0, torch.qint8)
    torch.save({"weight": weight}, tmp_path / "plain.pt")
    torch.save({"weight": quantized}, tmp_path / "quantized.pt")
    monkeypatch.delattr(name)
    assert torch.equal(hx.read_checkpoint(tmp_path / "plain.pt").state_dict["weight"], weight)
    with pytest.raises(hx.Error, match=f"{name}.*quantized tensors cannot be read"):
        hx.read_checkpoint(tmp_path / "quantized.pt")


def test_only_moving_a_module_is_lost(monkeypatch):
    monkeypatch.delattr(nn.Module, "_apply")
    assert hx.move([torch.ones(1)], "meta")[0].is_meta
    with pytest.raises(hx.Error, match=r"Module._apply.*a module cannot be moved"):
        hx.move(nn.Linear(1, 1), "meta")


def test_an_old_batch_norm_still_loads(monkeypatch):
    model = nn.BatchNorm2d(2)
    state = {"weight": torch.full((2,), 3.0), "bias": torch.ones(2)}
    state |= {"running_mean": torch.ones(2), "running_var": torch.ones(2)}
    monkeypatch.delattr("torch.nn.modules.batchnorm._NormBase")
    assert hx.load_checkpoint(model, state).missing == []
    assert model.weight.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"])
def test_unknown_load_hooks_are_taken_to_exist(name, monkeypatch):
    """Torch's own load needs these, so no whole load can run without them."""
    monkeypatch.setattr(lookup, "_announced", set())
    model = nn.Linear(1, 1)
    assert not adapts_on_load(model)
    delattr(model, name)
    with pytest.warns(hx.Notice, match=f"{name}.*may copy the model"):
        assert adapts_on_load(model)
