"""How two tensors differ, on every CPU backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyhookext.errors import InvalidTypeError, InvalidValueError
from pyhookext.kernels.difference import difference
from tests.inputs import FLOATS, tensors
from tests.pairs import PAIRS, assert_difference

X = torch.randn(100)
op = torch.ops.pyhookext.difference.default


@pytest.mark.parametrize("case", PAIRS)
def test_hard_pair(backend, case):
    a, b = PAIRS[case]()
    assert_difference(difference(a, b), a, b)
    assert_difference(difference(b, a), b, a)


def test_any_layout(backend):
    @given(a=tensors(), dtype=st.sampled_from(FLOATS), data=st.data())
    def check(a, dtype, data):
        order = torch.tensor(data.draw(st.permutations(range(a.dim()))))
        b = a.roll(1).to(dtype).permute(*order).contiguous().permute(*order.argsort())
        assert_difference(difference(a, b), a, b)

    check()


def test_more_than_one_chunk(backend):
    a = 3 + torch.randn(2, 1, 400, 700).mT
    b = (a + torch.linspace(0, 1, 400)).bfloat16().contiguous()
    assert_difference(difference(a, b), a, b)


def test_parameters_and_lazy_negation(backend):
    negated = torch.complex(X, X + 1).conj().imag
    with torch.inference_mode(), torch.autocast("cpu"):
        found = difference(torch.nn.Parameter(X), negated)
    assert_difference(found, X, -(X + 1))


def test_the_thread_count_changes_no_bit():
    (a, b), threads, results = 5 + torch.randn(2, 300_000), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(torch.empty(10, dtype=torch.int64))
            op(a, b, results[-1])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_tensors_that_cannot_be_compared():
    with pytest.raises(InvalidValueError, match=r"\(100,\) on cpu and \(10, 10\) on cpu"):
        difference(X, X.view(10, 10))
    with pytest.raises(InvalidValueError, match="on meta"):
        difference(X, X.to("meta"))
    with pytest.raises(InvalidTypeError, match="view_as_real"):
        difference(X, X * 1j)


def test_the_op_checks_its_own_arguments():
    record = torch.zeros(10, dtype=torch.int64)
    assert set(torch.library.opcheck(op, (X, X.half(), record)).values()) == {"SUCCESS"}
    for a, b in ((X, X[:99]), (X, X[None]), (X[:0], X[:0])):
        with pytest.raises(RuntimeError, match="one shape"):
            op(a, b, record)
    with pytest.raises(RuntimeError, match="10 elements"):
        op(X, X, record[:9])
