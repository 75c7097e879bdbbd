"""Feeds tensors to a program that is built on harness.h, and checks its answers against float64."""

import io
import re
import struct
import subprocess

import numpy as np
import torch

import pyhookext as hx
from pyhookext.kernels.binning import binning_for
from pyhookext.kernels.state import State
from tests.inputs import HARD
from tests.reference import assert_stats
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


def check_hard_inputs(command):
    cases = [(make(), histogram) for make in HARD.values() for histogram in (True, False, BINS)]
    request = b"".join(encode_tensor(x) + encode_binning(binning_for(each)) for x, each in cases)
    answers = (
        each if each is None else each.view(torch.int64) for each in exchange(command, request)
    )
    for x, histogram in cases:
        state = State(next(answers), next(answers), binning_for(histogram))
        assert_stats(hx.Stats(state), x, bins=BINS if histogram is BINS else None)
