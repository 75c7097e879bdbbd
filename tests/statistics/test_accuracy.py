"""Every backend against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyhookext as hx
from pyhookext.kernels.accumulate import accumulator
from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from tests.inputs import HARD, tensors
from tests.reference import assert_stats

BINS = hx.Bins(37, -1.5, 2.25)


@pytest.mark.parametrize("case", HARD)
def test_hard_input(backend, case):
    x = HARD[case]()
    assert hx.backend() == backend
    assert_stats(hx.stats(x), x)
    assert_stats(hx.stats(x, histogram=False), x)
    assert_stats(hx.stats(x, histogram=BINS), x, bins=BINS)


@given(x=tensors(), histogram=st.sampled_from([True, False, BINS]))
def test_any_tensor(backend, x, histogram):
    assert_stats(hx.stats(x, histogram=histogram), x, bins=BINS if histogram is BINS else None)


@given(parts=st.lists(tensors(), min_size=2, max_size=3))
def test_merge_equals_the_whole(backend, parts):
    assert_stats(sum(hx.stats(part) for part in parts), *parts)


def test_values_on_the_edges_of_equal_width_bins(backend):
    bins = hx.Bins(10, -0.3, 0.7)
    edges = torch.linspace(bins.low, bins.high, 11, dtype=torch.float64)
    x = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)]).repeat(200)
    stats = hx.stats(x, histogram=bins)
    assert torch.equal(stats.histogram.edges, edges)
    assert_stats(stats, x, bins=bins)


def test_a_million_accumulated_calls():
    rows = 1e4 + torch.randn(1000, 64)
    state = State.empty(torch.device("cpu"), LogBins())
    add = accumulator(state)
    for row in list(rows) * 1000:
        add(row)
    stats, exact = hx.Stats(state), rows.double()
    assert stats.count == int(stats.histogram.counts.sum()) == 64_000_000
    assert stats.mean == pytest.approx(exact.mean().item(), rel=1e-6)
    assert stats.std == pytest.approx(exact.std(correction=0).item(), rel=1e-5)
    assert stats.l1 == pytest.approx(1000 * exact.sum().item(), rel=1e-5)


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    # Overlapping rows make the kernel visit every element, without the memory for them.
    rows, width = 2**15 + 1, 2**16
    memory = torch.ones(rows + width - 1, dtype=torch.bfloat16)
    memory[0], memory[-1] = math.nan, -3
    stats = hx.stats(memory.as_strided((rows, width), (1, 1)))
    assert (stats.count, stats.nan, stats.min) == (rows * width, 1, -3)
    assert stats.histogram.counts.max() == rows * width - 2 > 2**31


@pytest.mark.slow
def test_offsets_past_two_to_the_31():
    memory = torch.empty(2**31 + 2**20, dtype=torch.int8)
    x = memory[:: 2**18]
    x.copy_(torch.arange(len(x)) % 100)
    assert_stats(hx.stats(x), x)


def test_thread_count_changes_no_bit():
    x, threads, results = 5 + torch.randn(1_000_003), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            stats = hx.stats(x)
            results.append((stats.mean, stats.std, stats.l1))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]


@pytest.mark.parametrize("scale", [1e-18, 1e-5, 1, 1e18 / 5])
def test_quantiles(backend, scale):
    x = (torch.randn(20_000).sign() * (1 + torch.randn(20_000).abs()) * scale).float()
    levels = torch.tensor([0, 0.001, 0.1, 0.3, 0.8, 0.999, 1], dtype=torch.float64)
    stats = hx.stats(x)
    for found, values in ((stats.quantile(levels), x), (stats.abs_quantile(levels), x.abs())):
        torch.testing.assert_close(found, values.double().quantile(levels), rtol=0.016, atol=0)


def test_a_quantile_across_zero_is_bounded_by_its_neighbours():
    levels = torch.linspace(0, 1, 101, dtype=torch.float64)
    for _ in range(20):
        x = torch.randn(6, dtype=torch.float64)
        sides = [x.quantile(levels, interpolation=side).abs() for side in ("lower", "higher")]
        error = (hx.stats(x).quantile(levels) - x.quantile(levels)).abs()
        assert (error <= 0.016 * torch.maximum(*sides)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_overflow_and_underflow_match_a_real_cast(dtype):
    x = torch.randn(100_000).sign() * 10 ** (24 * torch.rand(100_000) - 14)
    stats = hx.stats(x)
    too_large = (x.abs() > torch.finfo(dtype).max).double().mean().item()
    vanishing = (x.to(dtype).float() == 0).double().mean().item()
    assert stats.overflow(dtype) == pytest.approx(too_large, abs=6e-4)
    assert stats.underflow(dtype) == pytest.approx(vanishing, abs=6e-4)
