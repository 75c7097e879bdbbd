"""Channels and masks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyhookext as hx
from tests.inputs import CHANNELS, some, tensors
from tests.reference import assert_channels, assert_stats


@pytest.mark.parametrize("case", CHANNELS)
def test_against_float64(backend, case):
    x, dim, mask = CHANNELS[case]()
    assert_channels(hx.stats(x, channel_dim=dim, mask=mask), [x], dim, [mask])
    if mask is not None:
        assert_stats(hx.stats(x, mask=mask), x[mask])


@given(x=tensors(), data=st.data())
def test_any_layout(backend, x, data):
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    mask = some(*x.shape[: data.draw(st.integers(0, x.dim()))])
    assert_channels(hx.stats(x, channel_dim=dim, mask=mask), [x], dim, [mask])


@pytest.mark.parametrize("histogram", [False, hx.Bins(9, -1, 2)])
@pytest.mark.parametrize("dim", [0, 1])
def test_large_with_other_histograms(backend, histogram, dim):
    x = torch.randn(70, 17_000).movedim(0, dim).contiguous()
    stats = hx.stats(x, channel_dim=dim, histogram=histogram)
    assert_channels(stats, [x], dim, bins=histogram or None)


def test_sum_sparse_and_integer_masks():
    a, b, mask = torch.randn(4, 6).relu(), torch.randn(9, 6), some(9)
    both = hx.stats(a.to_sparse(), channel_dim=1) + hx.stats(b, channel_dim=-1, mask=mask.long())
    assert_channels(both, [a, b], 1, [None, mask])
    assert hx.stats(a).channels is None
    both.channels.mean.zero_()
    assert_channels(both, [a, b], 1, [None, mask])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channel_dim": 2}, r"dimension of \(4, 6\)"),
        ({"channel_dim": "auto"}, "an int"),
        ({"mask": torch.ones(6)}, r"leading dimensions of \(4, 6\), but found \(6,\)"),
        ({"mask": torch.ones(4, 6, 1)}, "leading dimensions"),
        ({"mask": torch.tensor([0, 0, 0, -torch.inf])}, "additive"),
        ({"mask": torch.tensor([0, 5, 1, 1])}, "0 and 1"),
        ({"mask": [1, 1, 0, 0]}, "as_tensor"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(hx.Error, match=message):
        hx.stats(torch.randn(4, 6), **options)


def test_different_channels_do_not_add():
    x = torch.randn(4, 6)
    with pytest.raises(ValueError, match="4 and 6"):
        hx.stats(x, channel_dim=0) + hx.stats(x, channel_dim=1)
