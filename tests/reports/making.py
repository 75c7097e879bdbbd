"""Reports that several test files read."""

import math
from collections import OrderedDict

import torch
from torch import nn

import pyhookext as hx
from tests.support import Apply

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
