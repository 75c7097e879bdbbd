"""The outputs of repeated blocks, which are recorded beside the chosen sites."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyhookext as hx


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.shift = nn.Linear(4, 4), 0.0

    def forward(self, x):
        return x + self.fc(x) + self.shift, x * 100


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(Block() for _ in range(3)), call

    def forward(self, x):
        for block in self.layers:
            x = self.call(block, x)[0]
        return x


def recorded(mon, folder):
    mon.report().save(folder / "run.json")
    hidden = json.loads((folder / "run.json").read_text())["model"]
    return {x["name"]: (x["count"], x["rms"]) for x in hidden if x["at"] == "block_output"}


def expected(model, x, kept=slice(None)):
    figures = {}
    for number, block in enumerate(model.layers):
        x = Block.forward(block, x)[0].detach()
        rms = x[kept].double().square().mean().sqrt().item()
        figures[f"layers.{number}"] = x[kept].numel(), pytest.approx(rms, rel=1e-5)
    return figures


@pytest.mark.parametrize("way", ["plain", "compiled", "reentrant", "checkpoint", "channels"])
def test_each_block_counts_once(tmp_path, way):
    model, x = Stack(), torch.randn(6, 4, requires_grad=True)
    if way in ("reentrant", "checkpoint"):
        model.call = lambda block, x: checkpoint(block, x, use_reentrant=way == "reentrant")
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    with hx.watch(run, every=2, channel_dim=-1 if way == "channels" else None) as mon:
        for _ in range(2):
            run(x).sum().backward()
            mon.step()
    assert recorded(mon, tmp_path) == expected(model, x)
    assert list(mon) == [f"layers.{number}.fc" for number in range(3)]
    assert not any(block._forward_hooks for block in model.layers)


def test_masks_pauses_copies_and_saved_state(tmp_path):
    model, x = Stack(), torch.randn(6, 4)
    with hx.watch(model) as mon:
        mon.mask(torch.arange(6) < 2)
        model(x)
        copy.deepcopy(model)(x)
        with mon.pause():
            model(x)
    with hx.watch(model) as resumed:
        resumed.load_state_dict(mon.state_dict())
    assert recorded(resumed, tmp_path) == expected(model, x, slice(2))


def test_blocks_that_are_renumbered_are_followed(tmp_path):
    model, x = Stack(), torch.randn(6, 4)
    with hx.watch(model) as mon:
        del model.layers[0]
        with pytest.warns(hx.Notice):
            mon.step()
        model(x)
    assert recorded(mon, tmp_path) == expected(model, x)


@pytest.mark.parametrize("options", [{"layers": "**.fc"}, {"at": "grad_output"}])
def test_a_narrower_choice_pays_for_none(tmp_path, options):
    model = Stack()
    with hx.watch(model, **options) as mon:
        model(torch.randn(6, 4)).sum().backward()
    assert recorded(mon, tmp_path) == {}


def test_the_first_nonfinite_site_is_one_that_the_monitor_has():
    model = Stack()
    model.layers[0].shift = math.nan
    with hx.watch(model) as mon:
        model(torch.randn(6, 4))
    assert mon.first_nonfinite().name == "layers.1.fc"
