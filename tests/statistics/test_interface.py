import math
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyhookext as hx
from pyhookext.errors import Notice
from tests.reference import assert_stats
from tests.support import forget_backend, python


def test_repr_is_one_line_that_shows_non_finite_counts():
    text = repr(hx.stats(torch.tensor([1.0, 3.0, math.nan, -math.inf])))
    assert text == "Stats(count=4, mean=2, std=1.414, min=1, max=3, nan=1, neginf=1)"


def test_stats_never_change():
    x = torch.randn(100)
    stats = hx.stats(x)
    stats.histogram.counts.zero_()
    _ = stats + stats
    with pytest.raises(AttributeError):
        stats.mean = 0
    assert_stats(stats, x)
    assert_stats(pickle.loads(pickle.dumps(stats)), x)


def test_quantiles_of_zeros_and_of_nothing():
    assert hx.stats(torch.randn(1000).relu()).quantile(0.2) == 0
    assert math.isnan(hx.stats(torch.empty(0)).quantile(0.5))


ONES = torch.ones(3)
BAD_CALLS = [
    (lambda: hx.stats([1.0]), TypeError, "Expected a tensor, but found list"),
    (lambda: hx.stats(ONES * 1j), TypeError, "complex64.*abs"),
    (lambda: hx.stats(ONES.to("meta")), TypeError, "meta"),
    (lambda: hx.stats(ONES, histogram=64), TypeError, "hx.Bins"),
    (lambda: hx.Bins(0, 0, 1), ValueError, "found 0"),
    (lambda: hx.Bins(10**12, 0, 1), ValueError, "1,048,576 bins"),
    (lambda: hx.Bins(2.5, 0, 1), TypeError, "whole number"),
    (lambda: hx.Bins(4, 1, 1), ValueError, "low < high"),
    (lambda: hx.Bins(4, 1, 0), ValueError, "low < high"),
    (lambda: hx.Bins(4, 0, math.inf), ValueError, "finite"),
    (lambda: hx.Bins(4, math.nan, 1), ValueError, "finite"),
    (lambda: hx.stats(ONES).quantile(99), ValueError, "0.99"),
    (lambda: hx.stats(ONES, histogram=False).quantile(0.5), ValueError, "histogram=True"),
    (lambda: hx.stats(ONES).overflow("fp16"), TypeError, "torch.float16"),
    (lambda: hx.stats(ONES) + hx.stats(ONES, histogram=False), ValueError, "same bins"),
    (lambda: hx.backend("gpu0"), ValueError, "'cuda:0'"),
]


@pytest.mark.parametrize(("call", "builtin", "message"), BAD_CALLS)
def test_bad_input(call, builtin, message):
    with pytest.raises(builtin, match=message) as raised:
        call()
    assert isinstance(raised.value, hx.Error)


def test_torch_path_warns_once_with_the_cause(backend, recwarn):
    forget_backend()
    hx.stats(ONES), hx.stats(ONES)
    notices = [str(each.message) for each in recwarn if each.category is Notice]
    assert len(notices) == (backend == "torch")
    assert all("PYHOOKEXT_BACKEND" in notice for notice in notices)


def test_no_op_reads_a_value_on_the_host(backend):
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.randn(100)
    with Ops():
        hx.stats(x)
        hx.stats(x, histogram=hx.Bins(4, 0, 1))
    syncing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert seen
    assert [op for op in seen if syncing & set(op.tags)] == []


def test_doctor():
    assert f"cpu        {hx.backend()} (" in python("-m", "pyhookext", "doctor").stdout
    refused = python("-m", "pyhookext", "doctor", status=1, PYHOOKEXT_BACKEND="sse9")
    assert "found 'sse9'" in refused.stdout


def test_import_loads_nothing_heavy():
    program = (
        "import sys, torch; a = set(sys.modules); import pyhookext; print(*{*sys.modules} - a)"
    )
    loaded = set(python("-c", program).stdout.split())
    assert "pyhookext" in loaded
    assert not loaded & {"rich", "safetensors", "torch._dynamo", "sympy", "transformers"}
