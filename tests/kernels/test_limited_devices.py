"""Devices that lack float64, or that scatter in 32 bits, played by a dispatch mode."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyhookext as hx
from pyhookext.kernels import moments

aten = torch.ops.aten


class WithoutFloat64(TorchDispatchMode):
    def __init__(self, error, allocates):
        super().__init__()
        self.error, self.allocates = error, allocates

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if result.dtype == torch.float64 and not (self.allocates and op is aten.ones.default):
            raise self.error("no float64 on this device")
        return result


class ScattersIn32Bits(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result.copy_(result.int()) if op is aten.scatter_add_.default else result


@pytest.mark.parametrize(("error", "allocates"), [(TypeError, False), (RuntimeError, True)])
def test_a_device_is_asked_whether_it_has_float64(error, allocates):
    uncached, device = moments.real_dtype.__wrapped__, torch.device("meta")
    assert uncached(device) == torch.float64
    with WithoutFloat64(error, allocates):
        assert uncached(device) == torch.float32


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_bin_counts_past_32_bits(backend):
    with ScattersIn32Bits():
        stats = hx.stats(torch.ones(3).expand(2**32, 3))
    assert stats.histogram.counts.max() == 3 * 2**32
