"""Checks of single inputs on any device. Run as a module, the small ones, for compute-sanitizer."""

import sys

import torch

import pyhookext as hx
from pyhookext.kernels.difference import difference
from pyhookext.kernels.ring import Ring
from tests.cuda_inputs import COPIES, OBSERVATIONS
from tests.inputs import CHANNELS, FLOATS
from tests.pairs import PAIRS, assert_difference
from tests.reference import assert_channels, assert_same_bits, assert_stats


def moved(x, device):
    """With the same strides and misalignment, which `to` would tidy up."""
    if x is None or not x.numel():
        return x if x is None else x.to(device)
    memory = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device, copy=True)
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def check_statistics(device, x, dim=None, mask=None, histogram=True):
    stats = hx.stats(
        moved(x, device), histogram=histogram, channel_dim=dim, mask=moved(mask, device)
    )
    bins = histogram if isinstance(histogram, hx.Bins) else None
    if dim is None:
        assert_stats(stats, x if mask is None else x[mask], bins=bins)
    else:
        assert_channels(stats, [x], dim, [mask], bins)


def check_copy(device, x, dtype, slots):
    ring = Ring(slots, dtype, device)
    ring.grow(x.numel())
    ring.write(moved(x, device), 1)
    assert_same_bits(ring.read(0, x.numel()).cpu().view(x.shape), x.to(dtype))


def check_difference(device, a, b):
    assert_difference(difference(moved(a, device), moved(b, device)), a, b)


def check_small_cases(device):
    assert hx.backend(device) != "torch"
    cases = [make() for make in (*OBSERVATIONS.values(), *CHANNELS.values())]
    for case in cases:
        if case[0].numel() < 50_000:
            check_statistics(device, *case)
    for make in COPIES.values():
        for dtype in FLOATS:
            check_copy(device, make(torch.float32), dtype, slots=2)
    for make in PAIRS.values():
        check_difference(device, *make())


if __name__ == "__main__":
    torch.manual_seed(0)
    check_small_cases(torch.device(sys.argv[1]))
