"""Hard inputs for the `difference` op, and its figures by NumPy, with no code of the library."""

import math

import numpy as np
import pytest
import torch

from tests.inputs import FLOATS, FP8, INTEGERS, planted
from tests.reference import values_of

N = 9_001  # Two tasks, several blocks and a tail.
SPECIALS = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0])


def noise(*shape):
    return torch.randn(shape or N, dtype=torch.float64)


def near(a, dtype=None, by=0.01):
    return a, (a.double() * (1 + by * noise(*a.shape))).to(dtype or a.dtype)


def one_ulp_apart(dtype):
    a = (3 + noise()).to(dtype)
    return a, planted(a.clone(), 7_777, a[7_777].nextafter(a.max()))


def masked(fill):
    hidden = torch.ones(70, 300).triu(1).bool()
    return [x.masked_fill(hidden, fill) for x in near(torch.randn(70, 300))]


def tied(a, b):
    """The first of the largest gaps is the last of them in the memory of a transposed tensor."""
    b[3, 90] = b[50, 40] = b[99, 2] = 1
    return a, b


def nhwc():
    return torch.randn(2, 5, 31, 33).to(memory_format=torch.channels_last)


PAIRS = {
    **{
        f"{p} and {q}": lambda p=p, q=q: near(noise(2_100).to(p), q) for p in FLOATS for q in FLOATS
    },
    **{
        f"{d}": lambda d=d: ((9 * torch.rand(300)).to(d), torch.rand(300))
        for d in (*FP8, *INTEGERS, torch.uint32, torch.uint64, torch.bool)
    },
    **{f"one ulp, {d}": lambda d=d: one_ulp_apart(d) for d in FLOATS[:2]},
    "rounded to float32": lambda: near(noise(), torch.float32, by=0),
    "several threads": lambda: near(torch.randn(70_001)),
    "the same": lambda: near(torch.randn(N), by=0),
    "unrelated": lambda: (torch.randn(N), torch.randn(N)),
    "opposite": lambda: (a := torch.randn(N), -a),
    "a constant": lambda: (torch.full((N,), 0.3, dtype=torch.float64), torch.randn(N)),
    "two constants": lambda: (torch.zeros(N), torch.full((N,), 0.3)),
    "a ramp": lambda: near(torch.arange(float(N))),
    "1e6 +- 1": lambda: near(1e6 + torch.randn(N), by=1e-6),
    "float64 1e9 +- 1": lambda: near(1e9 + noise(), by=1e-9),
    "an outlier first": lambda: near(planted(torch.randn(N), 0, 1e12)),
    **{f"{s}": lambda s=s: near(s * torch.randn(N)) for s in (1e37, 1e-30, 1e-42)},
    **{f"float64 {s}": lambda s=s: near(s * noise()) for s in (1e300, 1e150, 1e-150, 1e-300)},
    "huge against tiny": lambda: (1e300 * (a := noise()), 1e-300 * (a + noise())),
    "a tiny gap beside large values": lambda: [planted(noise() * 1e-250, 5, 1.0) for _ in "ab"],
    "changing magnitudes": lambda: near(noise(9, 2_048) * 10 ** (600 * noise(9, 1).cos() / 2)),
    "a gap past float32": lambda: (torch.tensor([3e38, 1]), torch.tensor([-3e38, 2])),
    "a gap past float64": lambda: (
        a := torch.tensor([math.inf, 1.0, 1e308], dtype=torch.float64),
        -a,
    ),
    "every pair of specials": lambda: (SPECIALS.repeat(5 * 99), SPECIALS.repeat_interleave(5 * 99)),
    "a mask of -inf": lambda: masked(-math.inf),
    "a mask of finfo.min": lambda: masked(torch.finfo().min),
    "nan first, in one": lambda: (planted(torch.randn(N), slice(8_500), math.nan), torch.randn(N)),
    "the same but for nan": lambda: near(planted(torch.randn(N), slice(8_500), math.nan), by=0),
    "nothing finite": lambda: (torch.full((N,), math.nan), torch.randn(N)),
    "0-d": lambda: (torch.tensor(2.5), torch.tensor(1)),
    "ties": lambda: tied(torch.zeros(100, 100), torch.zeros(100, 100)),
    "ties, one transposed": lambda: tied(torch.zeros(100, 100).T, torch.zeros(100, 100)),
    "ties, both transposed": lambda: tied(torch.zeros(100, 100).T, torch.zeros(100, 100).T),
    "channels-last": lambda: (nhwc(), nhwc().bfloat16()),
    "channels-last against first": lambda: (nhwc().contiguous(), nhwc()),
    "misaligned": lambda: (torch.randn(N)[1:], torch.randn(N + 2).half()[3:]),
    "rows": lambda: (torch.randn(3, 5_000)[:, 7:4_507], torch.randn(3, 9_000)[:, ::2]),
    "broadcast": lambda: (torch.randn(50, 1, 9).expand(50, 7, 9), torch.randn(9).expand(50, 7, 9)),
}


def _unit(values):
    return math.ldexp(1, math.frexp(np.abs(values).max())[1] - 1)


def _norm(values):
    return float(np.linalg.norm(values / _unit(values))) * _unit(values)


def _centred(values):
    values = values / _unit(values)
    values = values - values[0]
    return values - values.mean()


@np.errstate(over="ignore")
def assert_difference(found, a, b):
    x, y = values_of(a), values_of(b)
    finite = np.isfinite(x) & np.isfinite(y)
    agree = finite | (x == y) | (np.isnan(x) & np.isnan(y))
    assert (found.count, found.mismatched_nonfinite) == (finite.sum(), (~agree).sum())
    if not finite.any():
        assert (found.max_index, found.max_difference, found.norm_difference) == (-1, 0, 0)
        assert (found.norm_a, found.mean_b, found.correlation) == (0, 0, 0)
        return
    x, y = x[finite], y[finite]
    gaps = np.abs(x - y)
    assert found.max_difference == gaps.max()
    assert found.max_index == np.flatnonzero(finite)[gaps.argmax()]
    for norm, values in ((found.norm_a, x), (found.norm_b, y), (found.norm_difference, gaps)):
        assert norm == pytest.approx(_norm(values), rel=1e-10, abs=0)
    for mean, values in ((found.mean_a, x), (found.mean_b, y)):
        expected = (values / _unit(values)).mean() * _unit(values)
        assert mean == pytest.approx(expected, rel=0, abs=1e-13 * _unit(values))
    x, y = _centred(x), _centred(y)
    if x.any() and y.any():
        assert found.correlation == pytest.approx(x @ y / _norm(x) / _norm(y), rel=0, abs=1e-7)
    else:
        assert found.correlation == 0
