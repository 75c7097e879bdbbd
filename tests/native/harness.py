"""Feeds tensors to a program that is built on harness.h, and checks its answers against float64."""

import io
import math
import re
import struct
import subprocess

import numpy as np
import torch

import pyhookext as hx
from pyhookext.kernels import moments, site_state
from pyhookext.kernels.binning import LogBins, binning_for
from pyhookext.kernels.difference import Difference
from pyhookext.kernels.state import State
from tests.inputs import CHANNELS, FLOATS, HARD
from tests.pairs import PAIRS, assert_difference
from tests.reference import assert_channels, assert_same_bits, assert_stats
from tests.support import ROOT

BINS = hx.Bins(37, -1.5, 2.25)
_NAMES = re.findall(r"  X\((\w+), \w+\)", (ROOT / "csrc/core/elements.h").read_text())
_ALIASES = {"Char": "int8", "Byte": "uint8"}
_DTYPES = [getattr(torch, _ALIASES.get(name, name.lower())) for name in _NAMES]


def _array(data):
    return struct.pack("q", len(data)) + data


def integers(*values):
    return _array(struct.pack(f"{len(values)}q", *values))


def reals(*values):
    return _array(struct.pack(f"{len(values)}d", *values))


def encode_tensor(x):
    memory = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).numpy().tobytes()
    layout = ([_DTYPES.index(x.dtype)], x.shape, x.stride(), [x.storage_offset() * x.itemsize])
    return b"".join(integers(*each) for each in layout) + _array(memory)


def encode_binning(binning):
    edges = (binning.low, binning.high) if isinstance(binning, hx.Bins) else ()
    return integers(binning.n + 2 if binning else 0) + reals(*edges)


def exchange(command, request):
    """The arrays that the program answers with, as bytes in tensors."""
    done = subprocess.run(command, input=request, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()[:4000]
    answer = io.BytesIO(done.stdout)
    while header := answer.read(8):
        data = answer.read(*struct.unpack("q", header))
        yield torch.from_numpy(np.frombuffer(data, np.uint8).copy()) if data else None


def encode_observation(x, dim, mask, histogram):
    return (
        encode_tensor(x)
        + encode_binning(binning_for(histogram))
        + integers(-1 if dim is None else dim)
        + (integers(0) if mask is None else integers(1) + encode_tensor(mask))
    )


def check_statistics(command, cases):
    """Each case is a tensor, a channel dimension or None, a mask or None, and `histogram=`."""
    request = b"".join(integers(0) + encode_observation(*case) for case in cases)
    answers = (
        each if each is None else each.view(torch.int64) for each in exchange(command, request)
    )
    for x, dim, mask, histogram in cases:
        words, counters, channels = next(answers), next(answers), next(answers)
        channels = None if channels is None else channels.view(-1, len(words))
        stats = hx.Stats(State(words, counters, binning_for(histogram), channels=channels))
        bins = histogram if isinstance(histogram, hx.Bins) else None
        if dim is None:
            assert_stats(stats, x if mask is None else x[mask], bins=bins)
        else:
            assert_channels(stats, [x], dim, [mask], bins)


def check_many(command, tensors, histogram, loss_scale=None):
    """All in one call, with a copy of the first at the end that goes to a paused site."""
    inputs, binning = [*tensors, tensors[0]], binning_for(histogram)
    request = integers(3) + integers(len(inputs)) + b"".join(map(encode_tensor, inputs))
    request += encode_binning(binning) + _array(struct.pack("f", loss_scale) if loss_scale else b"")
    states, *counters = (
        each if each is None else each.view(torch.int64) for each in exchange(command, request)
    )
    *states, paused = states.view(len(inputs), -1)
    for order, (x, state, counts) in enumerate(zip(tensors, states, counters, strict=False), 1):
        stats = hx.Stats(State(state[site_state.RUNNING], counts, binning))
        seen = x.float() / loss_scale if loss_scale else x
        assert_stats(stats, seen, bins=histogram if isinstance(histogram, hx.Bins) else None)
        assert state[site_state.NAN_OR_POSINF] == (order if stats.nan + stats.posinf else 0)
    assert not paused[: site_state.PAUSED].any()
    assert counters[-1] is None or not counters[-1].any()


def check_copies(command, cases, slots=2):
    """Each case is a tensor that is not empty, and the dtype to store it in."""
    request = b"".join(
        integers(1) + encode_tensor(x) + integers(_DTYPES.index(dtype)) + integers(slots)
        for x, dtype in cases
    )
    answers = exchange(command, request)
    for x, dtype in cases:
        *untouched, written = next(answers).chunk(slots)
        assert not any(slot.any() for slot in untouched)
        assert_same_bits(written.view(dtype).view(x.shape), x.to(dtype))
        assert next(answers).view(torch.int64).tolist() == [1, 0]


def check_differences(command, pairs):
    request = b"".join(integers(4) + encode_tensor(a) + encode_tensor(b) for a, b in pairs)
    for (a, b), words in zip(pairs, exchange(command, request), strict=True):
        assert_difference(Difference(words.view(torch.int64)), a, b)


def check_steps(command, x, dim):
    """Five steps, of which every other counts, with two streams that write at once in each."""
    x, scales = x.clone(), (4.0, 1.0, 0.3, 1.0, 1.0)
    if x.is_floating_point():
        x.view(-1)[7] = math.nan
    request = integers(2) + encode_observation(x, dim, None, True) + integers(2) + integers(2)
    words, counters, channels, history = (
        each if each is None else each.view(torch.int64)
        for each in exchange(command, request + reals(*scales))
    )
    real = torch.promote_types(x.dtype, torch.float32)
    seen = [x.to(real) * torch.tensor(scale).double().reciprocal().float() for scale in scales]
    channels = None if dim is None else channels.view(-1, moments.WORDS)
    total = hx.Stats(State(words[site_state.ENDED], counters, LogBins(), channels=channels))
    if dim is None:
        assert_stats(total, *seen[::2] * 2)
    else:
        assert_channels(total, seen[::2] * 2, dim)
    for entry, step in zip(history.view(2, -1), (4, 2), strict=True):
        assert entry[0] == step
        assert_stats(hx.Stats(State(entry[1:], None, None)), seen[step], seen[step])
    # The NaN of step 0 is put down to the loss scale.
    first_nan = [3, 2, 2, 0, 0] if total.nan else [0] * 5
    assert site_state.onsets(words[None])[0].tolist() == [first_nan, [0] * 5]
    assert words[site_state.ENTRIES :].tolist() == [3, 5, 1]


def check_hard_inputs(command):
    hard = [make() for make in HARD.values()]
    cases = [(x, None, None, histogram) for x in hard for histogram in (True, False, BINS)]
    check_statistics(command, cases + [(*make(), True) for make in CHANNELS.values()])
    check_many(command, [torch.randn(140_000), *hard], True)
    small = [torch.randn(size).to(FLOATS[size % 2 * 2]) for size in range(80)]
    check_many(command, small, BINS, loss_scale=0.5)
    copies = [(x, x.dtype) for x in hard if x.numel()]
    casts = [(x, dtype) for x, source in copies if source in FLOATS for dtype in FLOATS[1:]]
    check_copies(command, copies + casts)
    for dim in (None, 1):
        check_steps(command, torch.randn(1_500, 33), dim)
    check_differences(command, [make() for make in PAIRS.values()])
