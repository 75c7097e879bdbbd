"""The registered ops, called directly."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pyhookext as hx
from pyhookext.kernels import native
from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from tests.reference import assert_stats

accumulate = torch.ops.pyhookext.accumulate.default
accumulate_many = torch.ops.pyhookext.accumulate_many.default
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
@pytest.mark.parametrize("call", [accumulate, native.accumulate], ids=["op", "direct"])
def test_bad_arguments(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(*BAD_ARGUMENTS[message]())


def test_threads_that_share_a_state_lose_nothing():
    state, parts = State.empty(X.device, LogBins()), list(torch.randn(2000, 500))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda part: accumulate(part, state.words, state.counters), parts))
    assert_stats(hx.Stats(state), *parts)


def test_opcheck_of_many():
    arguments = ([X, X.half()], words((2, 10)), [1, 0], [words(LogBins.n + 2) for _ in range(2)])
    assert set(torch.library.opcheck(accumulate_many, arguments).values()) == {"SUCCESS"}


BAD_LISTS = {
    "2 rows, but found 1": lambda: ([X, X], [0], []),
    "a row from 0 to 1, but found 2": lambda: ([X, X], [0, 2], []),
    "but found -1": lambda: ([X, X], [0, -1], []),
    "2 histograms or none": lambda: ([X, X], [0, 1], [words(LogBins.n + 2)]),
    "elements, but found 5": lambda: ([X], [0], [words(5)]),
    "freed": lambda: ([X, freed()], [0, 1], []),
}


@pytest.mark.parametrize("message", BAD_LISTS)
def test_a_bad_list_writes_nothing(message):
    table, (tensors, rows, counters) = words((2, 10)), BAD_LISTS[message]()
    with pytest.raises(RuntimeError, match=message):
        accumulate_many(tensors, table, rows, counters)
    assert not table.any()


def test_what_dlpack_does_not_tell_is_not_overlooked():
    negated = torch.complex(X, X + 1).conj().imag
    assert negated.is_neg()
    assert_stats(hx.stats(negated), -(X + 1))
    whole = torch.ones(100)
    part = whole[50:]
    for size in (200, 0):
        whole.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match="freed"):
            hx.stats(part)


def test_the_profiler_sees_the_op():
    with torch.profiler.profile() as profile:
        hx.stats(X)
    assert [each.name for each in profile.events()].count("pyhookext::accumulate") == 1


def test_the_dispatcher_is_skipped_for_plain_tensors_only():
    dispatched = []
    direct = native.extension.direct_accumulate(lambda x, *_: dispatched.append(x), ())
    unusual, record = X.to(torch.float8_e5m2), words(10)
    for x in (X, unusual):
        direct(x, record, None)
    assert [id(x) for x in dispatched] == [id(unusual)]
    assert_stats(hx.Stats(State(record, None, None)), X)
