"""Reports that several test files read."""

import math
from collections import OrderedDict
from dataclasses import replace

import torch
from torch import nn

import pyhookext as hx
from pyhookext.record.incident import Incident, as_event
from tests.support import Apply, need_transformers_5

HOSTILE_NAMES = [
    "</script><script>window['hacked']=1</script>",
    "<img src=x onerror=hacked=1>",
    "<!--<script>",
    '"></iframe><b>&amp;',
    "$script ${data}",
    "=HYPERLINK(A1)",
    " +1",
    "-1",
    "@SUM(A1)",
    "\uff1d1+1",
    "'quoted",
    'a,b;"c"\r\n=1',
    "\x1b[2J\u202egnp",
    "\ud800 層",
    "__proto__",
    "long" * 100,
]


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def watched(model, batches, **options):
    """The report after a forward pass, a backward pass and a step for each batch."""
    with hx.watch(model, **options) as mon:
        for x in batches:
            output = model(x)
            if output.requires_grad:
                output.backward(torch.randn_like(output))
            mon.step()
            model.zero_grad()
    return mon.report()


def hostile_report():
    model = nn.Sequential(OrderedDict((name, nn.Identity()) for name in HOSTILE_NAMES))
    model.add_module("typed", type("=<b>Layer", (nn.Identity,), {})())
    return watched(model, [torch.tensor([1.0, math.nan])], at="output")


def small_report():
    """Has a mask that does not fit `pool`, channels, and a last step of nothing but NaN."""
    model = chain(twice=Apply(lambda x: 2 * x), pool=Apply(lambda x: x.sum(1).T))
    x = torch.tensor([[[0.0, 1, 2], [3, 4, 5]], [[-1, 0, 8], [9, 9, 9]]])
    with hx.watch(model, at="output", channel_dim=-1) as mon:
        mon.mask(torch.tensor([[1, 1], [1, 0]]))
        for batch in (x, x * math.nan):
            model(batch)
            mon.step()
    return mon.report()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.gain = 1.0

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)) * self.gain)


class Deep(nn.Module):
    """Returns its loss."""

    def __init__(self, depth):
        super().__init__()
        self.layers, self.head = nn.ModuleList(Block() for _ in range(depth)), nn.Linear(8, 1)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x).square().mean()


def deep_run(gain=lambda step: 1, steps=40, **options):
    """The report and the losses. `gain(step)` multiplies the input of `layers.17.down`."""
    torch.manual_seed(0)
    model, losses = Deep(20), []
    optimizer = torch.optim.SGD(model.parameters())
    with hx.watch(model, optimizer=optimizer, **{"at": "output", **options}) as mon:
        for step in range(steps):
            model.layers[17].gain, optimizer.param_groups[0]["lr"] = gain(step), 1e-7 * (step + 1)
            loss = model(torch.randn(64, 8))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return mon.report(), losses


def experts_report(tokens_by_step, **options):
    """Each step's entry says how many tokens each expert gets."""
    model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(2, 2) for _ in tokens_by_step[0])})
    with hx.watch(model, at="output", **options) as mon:
        for tokens in tokens_by_step:
            for expert, count in zip(model["experts"], tokens, strict=True):
                if count:
                    expert(torch.randn(count, 2))
            mon.step()
    return mon.report()


def drifting_run(folder):
    """Two windows, in which the standard deviation is 1 and then 5."""
    model = chain(layer=nn.Identity())
    with hx.watch(model, at="output", log=folder) as mon:
        for std in (1, 5):
            for _ in range(4):
                model(std * torch.randn(20_000))
                mon.step()
            mon.state_dict()  # Ends a window.
    return hx.open_run(folder)


def mixtral_run(folder):
    """The run, and how many tokens each expert got in each of two windows."""
    transformers = need_transformers_5()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 32, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    model = transformers.MixtralModel(transformers.MixtralConfig(**sizes, **heads))
    tokens = []
    model.layers[0].mlp.gate.register_forward_hook(
        lambda _, __, out: tokens.append(out[2].flatten().bincount(minlength=4))
    )
    with hx.watch(model, at="output", log=folder) as mon:
        for ids in (torch.randint(32, (4, 16)), torch.zeros(4, 16, dtype=torch.int64)):
            model(ids)
            mon.step()
            mon.state_dict()
    return hx.open_run(folder), torch.stack(tokens)


def with_incidents(report, steps, summary="'layers.17.down' made a NaN"):
    """As if each of these steps had been explained."""
    place = {"phase": "forward", "name": "layers.17.down", "file": "model.py", "line": 7}
    incidents = (Incident("nonfinite", x, f"{summary} in step {x}.", **place) for x in steps)
    return hx.Report(replace(report._record, events=tuple(map(as_event, incidents))))
