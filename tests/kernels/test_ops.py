"""The registered ops, called directly."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pyhookext as hx
from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from tests.reference import assert_stats

accumulate = torch.ops.pyhookext.accumulate.default
X = torch.randn(100)


def words(n, **options):
    return torch.zeros(n, **{"dtype": torch.int64, **options})


def freed():
    x = torch.ones(100)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize("rest", [(None,), (words(LogBins.n + 2),), (words(6), 0, 4, 0.0, 1.0)])
def test_opcheck(rest):
    results = torch.library.opcheck(accumulate, (X, words(10), *rest))
    assert set(results.values()) == {"SUCCESS"}


BAD_ARGUMENTS = {
    "10 elements, but found 9": lambda: (X, words(9), None),
    "int64, but found Float": lambda: (X, torch.zeros(10), None),
    "contiguous": lambda: (X, words(20)[::2], None),
    "one device": lambda: (X, words(10, device="meta"), None),
    "elements, but found 5": lambda: (X, words(10), words(5)),
    "low < high": lambda: (X, words(10), words(6), 0, 4, 1.0, 0.0),
    "bins, but found -2": lambda: (X, words(10), words(0), 0, -2, 0.0, 1.0),
    "ComplexFloat": lambda: (X * 1j, words(10), None),
    "dense": lambda: (X.to_sparse(), words(10), None),
    "freed": lambda: (freed(), words(10), None),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments(message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        accumulate(*BAD_ARGUMENTS[message]())


def test_threads_that_share_a_state_lose_nothing():
    state, parts = State.empty(X.device, LogBins()), list(torch.randn(2000, 500))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda part: accumulate(part, state.words, state.counters), parts))
    assert_stats(hx.Stats(state), *parts)
