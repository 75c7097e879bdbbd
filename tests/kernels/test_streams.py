"""Every use of device state is ordered, on any streams. tests/gpu has the same on real ones."""

import copy
import gc
import itertools
import random
import weakref

import pytest
import torch

import pyhookext as hx
from pyhookext import torch_internals
from pyhookext.kernels import streams
from pyhookext.kernels.accumulate import Extras, accumulator
from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.ring import Ring
from pyhookext.kernels.site_table import Batch, SiteTable
from pyhookext.kernels.state import State
from tests.kernels.simulated_streams import Gpu, Stream
from tests.reference import assert_stats

CPU, X = torch.device("cpu"), torch.randn(6, 4)


@pytest.fixture
def gpu(monkeypatch):
    with Gpu(monkeypatch) as simulated:
        yield simulated


def shuffle_over_streams(gpu, actions):
    chance, pool = random.Random(0), [Stream() for _ in range(3)]
    for _ in range(100):
        if chance.random() < 0.1:
            pool[chance.randrange(3)] = Stream()
        with gpu.on(chance.choice(pool)):
            chance.choice(actions)()
    return gpu.faults


def use_a_table(gpu):
    table = SiteTable(CPU, LogBins(), every=2, history=3, rows=1)
    sites = [table.open()]
    batch = Batch(0, [0], [sites[0].state.counters])

    def add():
        sites[-1].add(X, 1, Extras(channels=sites[-1].channels, channel_dim=1))

    return shuffle_over_streams(
        gpu,
        [
            *[add] * 6,
            lambda: sites.append(table.open()),
            lambda: table.open_channels(sites[-1], 4),
            lambda: table.set_step(4),
            lambda: table.total(sites[-1]),
            lambda: table.history(sites[-1:], torch.tensor([1])),
            lambda: table.add_many(batch, [X], 1, None, histogram=True),
            lambda: table.take_back(batch, table.copy_counters(batch)),
            table.states,
            table.end_step,
            table.clear,
        ],
    )


def use_a_ring(gpu):
    ring = Ring(2, torch.float16, CPU)
    ring.grow(X.numel())
    return shuffle_over_streams(
        gpu,
        [
            lambda: ring.write(X, 1),
            lambda: ring.read(0, 5),
            lambda: ring.grow(ring.slot_elements + 1),
        ],
    )


@pytest.mark.parametrize("use", [use_a_table, use_a_ring])
def test_all_work_is_ordered(backend, gpu, use):
    assert use(gpu) == []


@pytest.mark.parametrize("use", [use_a_table, use_a_ring])
def test_the_detector_misses_no_fault(gpu, use, monkeypatch):
    monkeypatch.setattr(streams, "_wait", lambda *arguments: None)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *arguments: None)
    faults = " ".join(use(gpu))
    assert "may run beside" in faults
    assert "may be reused" in faults


@pytest.mark.parametrize("read", [lambda s: s, lambda s: s + s, copy.deepcopy])
def test_stats_are_read_on_another_stream(gpu, read):
    with gpu.on(Stream()):
        stats = hx.stats(X, channel_dim=1)
    assert read(stats).max == X.max()
    assert gpu.faults == []


def test_a_mask_outlives_the_kernel_that_reads_it(backend, gpu):
    add, mask, side = accumulator(State.empty(CPU, None)), X[:, 0] > 0, Stream()
    with gpu.on(side):
        add(X, 0, Extras(mask=mask))
    assert gpu.faults == []


def test_writers_wait_for_no_other_writer(gpu):
    state, side = State.empty(CPU, LogBins()), Stream()
    add = accumulator(state)
    for stream in (gpu.current, side) * 3:
        with gpu.on(stream):
            add(X)
    assert (gpu.current.waits, side.waits) == (0, 1)
    assert_stats(hx.Stats(state), *[X] * 6)


def test_a_graph_orders_its_own_streams_and_waits_for_no_other(gpu):
    table = SiteTable(CPU, LogBins(), every=1, history=3, rows=1)
    site, origin, fork = table.open(), Stream(), Stream()
    with gpu.on(origin):
        table.end_step()
    with gpu.capturing(origin, fork):
        for _ in range(2):
            site.add(X)
            with gpu.on(fork):
                site.add(X)
            table.end_step()
    assert_stats(hx.Stats(table.total(site)), *[X] * 4)
    assert gpu.faults == []


def test_only_what_a_graph_uses_outlives_its_owner(gpu):
    states, mask = [State.empty(CPU, None) for _ in range(2)], X[:, 0] > 0
    with gpu.capturing(Stream()):
        accumulator(states[0])(X, 0, Extras(mask=mask))
    tensors = [weakref.ref(each) for each in (states[0].words, mask, states[1].words)]
    del states, mask
    gc.collect()
    assert [each() is not None for each in tensors] == [True, True, False]


def test_state_is_never_made_inside_a_graph(gpu):
    table, ring = SiteTable(CPU, None, every=1, history=3, rows=2), Ring(1, X.dtype, CPU)
    site, watched, captured = table.open(), torch.nn.Identity(), torch.nn.Identity()
    observers = hx.watch(watched), hx.capture(captured, "")
    attempts = [
        lambda: hx.stats(X),
        lambda: watched(X),
        lambda: captured(X),
        lambda: Ring(1, X.dtype, CPU),
        lambda: ring.grow(5),
        lambda: table.open_channels(site, 4),
        table.open,
        table.end_step,
    ]
    for attempt in attempts:
        with gpu.capturing(Stream()), pytest.raises(hx.Error, match="Warm up first"):
            attempt()
    watched(X), captured(X)
    assert (observers[0][""].count, observers[1][""].numel()) == (24, 24)


def test_a_ring_that_a_graph_writes_cannot_move(gpu):
    ring = Ring(1, X.dtype, CPU)
    ring.grow(X.numel())
    with gpu.capturing(Stream()):
        ring.write(X, 1)
    with pytest.raises(hx.Error, match=r"at most 24 elements.*largest input"):
        ring.grow(25)
    assert ring.read(0, 24).equal(X.flatten())


def test_a_stream_is_looked_up_once_per_device_and_handle(monkeypatch):
    handles, made = iter([0, 7, 0, 0]), itertools.count()
    monkeypatch.setattr(torch_internals, "_raw_cuda_stream", lambda index: next(handles))
    monkeypatch.setattr(torch_internals, "_cuda_streams", {})
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: next(made))
    assert [torch_internals.current_cuda_stream(index) for index in (0, 0, 0, 1)] == [0, 1, 0, 2]
