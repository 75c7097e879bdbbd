"""Inputs that reach the paths which only the CUDA kernels have."""

import math

import torch

import pyhookext as hx
from tests.inputs import FLOATS, padding, planted, some

STEP = 256 * 32  # The elements that one block reads at a time.


def around_edges(bins, dtype):
    edges = torch.linspace(bins.low, bins.high, bins.n + 1, dtype=torch.float64).to(dtype)
    return torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)])


def around_the_fine_bins():
    edges = torch.tensor([2.0**-64, 2.0**64, 2.0**-126, -(2.0**-64), -(2.0**64)])
    near = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])
    # Each in a batch of its own.
    return planted(torch.randn(STEP), torch.arange(len(near)) * 4, near)


def many_axes(dtype):
    return torch.randn(3, 3, 3, 3, 3, 3, 16).to(dtype)[1:, :2, ::2, 1:, :2, 1:, :8]


def sprinkled(x, value, share):
    return x.masked_fill(some(*x.shape, share=share), value)


# For the kernels that read bfloat16 in pairs: what they take and refuse, and changes between.
PAIRS = {
    "normal": lambda x: x,
    "after relu": lambda x: -x.relu(),
    "sparse": lambda x: sprinkled(x + 3, 0, 0.97),
    "offset": lambda x: x + 100,
    "constant": lambda x: x * 0 + 0.3,
    "nearly constant": lambda x: sprinkled(x * 0 + 1, 1 + 2**-7, 0.01),
    "drifting": lambda x: x + torch.linspace(-50, 50, len(x))[:, None],
    "zeros after an offset": lambda x: planted(x + 9, slice(len(x) // 2, None), 0),
    "masked": lambda x: sprinkled(sprinkled(x, -math.inf, 0.005), -3e38, 0.005),
    "nan": lambda x: sprinkled(x, math.nan, 0.01),
    "below the fine bins": lambda x: sprinkled(sprinkled(x, 2**-65, 0.01), -(2**-130), 0.01),
    "on the first fine bin": lambda x: sprinkled(x, -(2**-64), 0.1),
    "at the least magnitude": lambda x: x * 2**-49.5,
    "at the greatest magnitude": lambda x: x * 2**45.3,
    "every magnitude": lambda x: x * 2 ** torch.linspace(-135, 125, len(x))[:, None],
}

AWKWARD_BINS = (
    hx.Bins(10, -0.3, 0.7),
    hx.Bins(1, 0, 1),
    hx.Bins(1_000, 999.9, 1_000.1),
    hx.Bins(8_500, -3, 3),
    hx.Bins(20_000, -3, 3),
    hx.Bins(7, -1e-42, 1e-41),
    hx.Bins(7, -1e38, 3e38),
)

# A tensor, its channel dimension or None, a mask or None, and `histogram=`.
OBSERVATIONS = {
    "several rounds": lambda: (0.3 + torch.zeros(131 * STEP + 5).bfloat16(), None, None, True),
    "outlier among many": lambda: (planted(torch.rand(70 * STEP), 0, 3e9), None, None, False),
    "nan in the last round": lambda: (planted(torch.randn(9_000, 3), -1, math.nan), 1, None, True),
    "around the fine bins": lambda: (around_the_fine_bins(), None, None, True),
    "whole steps": lambda: (torch.randn(2 * STEP).half(), None, None, True),
    "misaligned whole steps": lambda: (torch.randn(2 * STEP + 1)[1:], None, None, True),
    "shorter than its misalignment": lambda: (torch.randn(8).half()[5:7], None, None, True),
    "one channel": lambda: (torch.randn(1, 5 * STEP + 3), 0, None, True),
    "long channels": lambda: (torch.randn(2, 6 * STEP).relu().bfloat16(), 0, None, True),
    "more groups than blocks": lambda: (torch.randn(2, 150, 64).half(), 1, some(2), True),
    "broadcast vectors": lambda: (torch.randn(1, 64).expand(9, 64), None, some(9), True),
    "rows of one vector": lambda: (torch.randn(3_000, 8)[:, 4:], None, None, True),
    **{
        f"masked tokens, {d}": lambda d=d: (
            torch.randn(7, 99, 64).to(d),
            None,
            padding(7, 99),
            True,
        )
        for d in FLOATS
    },
    **{f"nchw, {d}": lambda d=d: (torch.randn(5, 6, 8, 9).to(d), 1, some(5), True) for d in FLOATS},
    **{f"many axes, {d}": lambda d=d: (many_axes(d), 2, some(2, 2), True) for d in FLOATS},
    **{
        f"edges of {bins}, {d}": lambda bins=bins, d=d: (around_edges(bins, d), None, None, bins)
        for bins in AWKWARD_BINS
        for d in FLOATS[:3]
    },
    **{
        f"pairs, {name}, channels {dim}": lambda shape=shape, dim=dim: (
            shape(torch.randn(1_100, 40)).bfloat16(),
            dim,
            None,
            True,
        )
        for name, shape in PAIRS.items()
        for dim in (None, 1)
    },
    "pairs, no histogram": lambda: (
        sprinkled(torch.randn(3 * STEP), 2**-130, 0.1).bfloat16(),
        None,
        None,
        False,
    ),
    "pairs, rounds of zeros": lambda: (
        planted(torch.zeros(131 * STEP).bfloat16(), 9, 1),
        None,
        None,
        False,
    ),
    "pairs, sliced rows": lambda: (torch.randn(700, 99).bfloat16()[1:, 3:70], 1, None, False),
    "zeros and constants in many bins": lambda: (
        torch.cat([torch.ones(STEP), torch.randn(STEP).relu()]).expand(3, -1),
        None,
        None,
        hx.Bins(20_000, -3, 3),
    ),
}

# Each is stored in each float dtype.
COPIES = {
    "whole vectors": lambda dtype: torch.randn(3 * STEP).to(dtype),
    "a tail": lambda dtype: torch.randn(1_003).to(dtype),
    "only a tail": lambda dtype: torch.randn(3).to(dtype),
    "aligned rows": lambda dtype: torch.randn(5, 30, 48).to(dtype)[:, 1:, 8:40],
    "transposed": lambda dtype: torch.randn(40, 64).to(dtype).T,
    "many axes": many_axes,
}
