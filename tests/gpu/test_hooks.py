"""Hooks on a device: streams, graphs, syncs and threads."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.errors import Notice
from pyhookext.kernels import backends
from tests.reference import assert_channels, assert_stats
from tests.replicas import Machine
from tests.support import Apply, forget_backend, mlp, python

ROWS = 3_000  # Enough for several blocks.


def batches(hardware, count):
    made = list(torch.randn(count, ROWS, 40, device=hardware.device))
    hardware.synchronize()
    return made


@pytest.fixture(params=["kernels", "torch path"])
def either_path(request, hardware, monkeypatch):
    if request.param == "torch path":
        monkeypatch.setenv(backends.FORCING_VARIABLE, "torch")
        forget_backend()
        with pytest.warns(Notice, match="plain torch ops"):
            backends.is_native(hardware.device)
    yield
    forget_backend()


def test_two_streams_lose_nothing_and_a_read_waits_for_both(hardware, either_path):
    model, inputs = nn.Identity(), batches(hardware, 40)
    streams = hardware.stream(), hardware.stream()
    with hx.watch(model, at="output", channel_dim=1) as mon:
        for turn, x in enumerate(inputs):
            with streams[turn % 2]:
                if turn in (0, 2, 3):
                    hardware.stall()
                model(x)
        assert_channels(mon[""], inputs, 1)


def test_steps_and_resets_fall_between_the_streams_writes(hardware, either_path):
    model, inputs, side = nn.Identity(), batches(hardware, 4), hardware.stream()
    with hx.watch(model, at="output") as mon:
        for step, x in enumerate(inputs):
            with side:
                hardware.stall()
                model(x)
            if step == 0:
                mon.reset()
            hardware.stall()
            mon.step()
        history = mon.history("")
    assert history["step"].tolist() == [1, 2, 3]
    assert history["max"].tolist() == [x.max().item() for x in inputs[1:]]


def test_stats_and_captures_are_read_on_another_stream(hardware, either_path):
    model, inputs = nn.Identity(), batches(hardware, 3)
    with hx.capture(model, "", last=3) as acts:
        for x in (inputs[0][:9], *inputs[1:]):
            with hardware.stream():
                hardware.stall()
                model(x)
    assert all(map(torch.equal, acts.recent(""), (inputs[0][:9], *inputs[1:])))
    with hardware.stream():
        hardware.stall()
        stats = hx.stats(inputs[0])
    assert_stats(stats, inputs[0])


def test_freed_state_is_not_reused_under_a_pending_write(hardware):
    model, (x,) = nn.Identity(), batches(hardware, 1)
    with hx.watch(model, at="output") as mon:
        model(x)
        with hardware.stream():
            hardware.stall()
            model(x)
    del mon
    gc.collect()
    sizes = (35, 8_447) * 50  # A state, and a histogram.
    successors = [torch.zeros(size, dtype=torch.int64, device=x.device) for size in sizes]
    hardware.synchronize()
    assert not torch.cat(successors).any()


def test_threads_with_streams_of_their_own(hardware):
    model, inputs = nn.Identity(), batches(hardware, 40)

    def work(x):
        with hardware.stream():
            model(x)

    with hx.watch(model, at="output") as mon, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs))
    assert_stats(mon[""], *inputs)


def test_graph_replays_count_step_pause_and_fill_the_ring(hardware, either_path):
    model, inputs = Apply(lambda x: 2 * x), batches(hardware, 7)
    inputs[4][5, 5] = math.nan
    static = inputs[0].clone()
    with hx.watch(model, at="output", every=2) as mon, hx.capture(model, "", last=3) as acts:

        def step():
            model(static)
            mon.step()

        replay = hardware.graph(step)
        for x in inputs[1:]:
            static.copy_(x)
            replay()
    assert_stats(mon[""], *(2 * x for x in inputs[::2]))
    assert mon.history("")["step"].tolist() == [0, 2, 4, 6]
    assert mon.first_nonfinite().step == 4
    assert acts[""].equal(2 * inputs[-1])


def test_a_graph_of_forward_and_backward(hardware):
    model, static = Apply(lambda x: 2 * x), batches(hardware, 1)[0].requires_grad_()
    with hx.watch(model) as mon:
        replay = hardware.graph(lambda: torch.autograd.grad(model(static).square().sum(), static))
        replay()
        replay()
    assert_stats(mon.at("grad_output")[""], *[4 * static] * 3)


@pytest.mark.needs_cuda
@pytest.mark.parametrize("observe", [hx.watch, lambda model: hx.capture(model, "")])
def test_a_graph_without_a_warm_up_is_refused(observe):
    model, x = Apply(lambda x: 2 * x), torch.ones(9, device="cuda")
    model(x)
    refused = pytest.raises(hx.Error, match="Warm up first")
    with observe(model), torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
        model(x)


def test_training_never_syncs(hardware):
    model = mlp().to(hardware.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(ROWS, 8, device=hardware.device)
    mask, ats = x[:, 0] > 0, ("output", "grad_output", "param", "param_grad", "param_update")
    watching = hx.watch(model, at=ats, optimizer=optimizer, channel_dim="auto")
    capturing = hx.capture(model, "fc1", at=ats[:2], last=2, dtype=torch.float16)
    with watching as mon, capturing as acts, hardware.forbid_syncs():
        mon.mask(mask)
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
        whole, captured, stats = mon["fc2"], acts["fc1"], hx.stats(x)
    assert whole.count == 3 * 4 * mask.sum()
    assert captured.shape == (ROWS, 16)
    assert_stats(stats, x)


@pytest.mark.slow
def test_the_first_use_may_be_on_a_new_thread_that_must_not_sync(hardware):
    program = f"""
import concurrent.futures, torch, pyhookext as hx
x = torch.arange(100_001.0, device="{hardware.device}")
if x.is_cuda:
    torch.cuda.set_sync_debug_mode("error")
stats = concurrent.futures.ThreadPoolExecutor().submit(hx.stats, x).result()
if x.is_cuda:
    assert torch.cuda.get_sync_debug_mode() == 2
    torch.cuda.set_sync_debug_mode("default")
print(stats.max, hx.backend(x.device) != "torch")
"""
    assert python("-c", program).stdout.split() == ["100000.0", "True"]


def test_the_loss_scale_is_taken_out(hardware):
    model, (x,) = Apply(lambda x: 2 * x), batches(hardware, 1)
    scaler = torch.amp.GradScaler(hardware.device.type, init_scale=1024)
    with hx.watch(model, scaler=scaler) as mon:
        scaler.scale(model(x.requires_grad_()).square().sum()).backward()
    assert_stats(mon.at("grad_output")[""], 4 * x)


def test_two_replicas_on_one_device(hardware, monkeypatch):
    wrapper = Machine(hardware.device.type, monkeypatch).wrap(Apply(lambda x: 2 * x), [0, 0])
    inputs = batches(hardware, 5)
    with hx.watch(wrapper, at="output") as mon, hx.capture(wrapper, "") as acts:
        for x in inputs:
            wrapper(x)
    assert len(acts.shards("")) == 2
    assert acts[""].equal(2 * inputs[-1])
    assert_stats(mon[""], *(2 * x for x in inputs))


@pytest.mark.needs_cuda
def test_a_hook_call_is_one_launch_and_no_allocation():
    model, x = nn.Identity(), torch.randn(ROWS, 400, device="cuda")
    with hx.watch(model, at="output", channel_dim=1), hx.capture(model, "", last=2):
        model(x), model(x)
        torch.cuda.synchronize()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            model(x)
            torch.cuda.synchronize()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    on_gpu = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    # The profiler files its own overhead there too.
    work = [name for name in on_gpu if any(word in name.lower() for word in ("kernel", "mem"))]
    assert sorted("accumulate_kernel" in name for name in work) == [False, True], on_gpu
