"""Many tensors in one call."""

import math

import pytest
import torch

import pyhookext as hx
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.accumulate import accumulate_many
from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from tests.inputs import HARD
from tests.reference import assert_stats

BINS = hx.Bins(37, -1.5, 2.25)


def table(rows, width=moments.WORDS):
    return torch.zeros(rows, width, dtype=torch.int64)


@pytest.mark.parametrize("binning", [None, LogBins(), BINS])
def test_each_tensor_adds_to_its_own_row(backend, binning):
    tensors = [make() for make in HARD.values()]
    tensors += [torch.nn.Parameter(torch.randn(size)) for size in (1, 7, 64, 100, 4_097)]
    words, rows = table(len(tensors) + 1), torch.randperm(len(tensors)).tolist()
    counters = binning and list(table(len(tensors), binning.n + 2))
    accumulate_many(tensors, words, rows, counters, binning)
    for i, (x, row) in enumerate(zip(tensors, rows, strict=True)):
        stats = hx.Stats(State(words[row], counters and counters[i], binning))
        assert_stats(stats, x, bins=BINS if binning is BINS else None)
    assert not words[-1].any()


def test_a_row_that_is_named_twice_gets_both(backend):
    tensors, words = [torch.randn(size) for size in (50, 90_000, 3)], table(1)
    counters = table(1, LogBins.n + 2)[0]
    accumulate_many(tensors, words, [0, 0, 0], [counters] * 3, LogBins())
    assert_stats(hx.Stats(State(words[0], counters, LogBins())), *tensors)


@pytest.mark.parametrize(("order", "onsets"), [(0, [0, 0, 0]), (5, [0, 6, 0])])
def test_site_states_note_onsets_and_may_be_paused(backend, order, onsets):
    tensors = [torch.ones(3), torch.tensor([1, math.nan]), torch.tensor([math.nan])]
    states = table(3, site_state.WORDS)
    states[2, site_state.PAUSED] = 1
    accumulate_many(tensors, states, range(3), order=order)
    assert states[:, site_state.NAN_OR_POSINF].tolist() == onsets
    assert moments.count_of(moments.unpack(states)).tolist() == [3, 2, 0]


def test_a_loss_scale_is_taken_out(backend):
    tensors, words = [torch.randn(300).half(), torch.randn(9)], table(2)
    accumulate_many(tensors, words, [0, 1], loss_scale=torch.tensor(8.0))
    for x, row in zip(tensors, words, strict=True):
        assert_stats(hx.Stats(State(row, None, None)), x.float() / 8)


def test_the_thread_count_changes_no_bit():
    tensors = [5 + torch.randn(size) for size in (30_000, 7, 200_000, *[3_000] * 100)]
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(table(2))
            accumulate_many(tensors, results[-1], [i % 2 for i in range(len(tensors))])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
