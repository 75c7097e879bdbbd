"""Observers leave nothing behind, and survive threads and interrupts."""

import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.hooks.global_hooks import observers_suspended
from pyhookext.kernels import ring
from tests.support import ALL_ATS, Apply, hook_count, mlp, python


def state_of(model):
    tables = [x for m in model.modules() for x in vars(m).values() if isinstance(x, dict)]
    return [list(vars(m)) for m in model.modules()], [
        (list(x), dict(getattr(x, "__dict__", {}))) for x in tables
    ]


def test_the_model_is_as_it_was_in_any_order():
    model = mlp()
    before = state_of(model)
    for order in itertools.permutations(range(3)):
        observers = [
            hx.watch(model, at=ALL_ATS),
            hx.capture(model, "fc1", at=ALL_ATS),
            hx.hook(model, "", lambda event: None),
        ]
        for place in order:
            model(torch.randn(2, 8)).sum().backward()
            observers[place].close()
        assert state_of(model) == before


@pytest.mark.slow
def test_torch_is_as_it_was():
    program = """
import sys, torch, pyhookext as hx
def state():
    hooks = torch.nn.modules.module._global_module_registration_hooks
    apply = sys.modules["torch.nn.parallel.data_parallel"].parallel_apply
    return apply, list(sys.meta_path), dict(hooks)
model, before = torch.nn.Linear(1, 1), state()
for order in (1, -1):
    first, last = [hx.watch(model), hx.capture(model, "")][::order]
    first.close(), first.close()
    assert state() != before
    last.close()
    assert state() == before

import torch._dynamo.config as dynamo, torch._inductor.config as inductor
assert dynamo.skip_nnmodule_hook_guards
before = inductor.get_config_copy(), dynamo.get_config_copy()
hx.watch(model).close()
assert inductor.get_config_copy() == before[0]
assert dynamo.get_config_copy() == {**before[1], "skip_nnmodule_hook_guards": False}
"""
    python("-c", program)


def test_attaching_beside_a_running_thread(observe):
    model = nn.Sequential(*(nn.Sequential(nn.Tanh()) for _ in range(20)))
    x, stop = torch.randn(3, requires_grad=True), threading.Event()
    expected, interval = model(x), sys.getswitchinterval()

    def serve():
        while not stop.is_set():
            output = model(x)
            output.sum().backward()
            assert torch.equal(output, expected)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            for _ in range(30):
                observe(model, None, ALL_ATS).observer.close()
        finally:
            stop.set()
            sys.setswitchinterval(interval)
        served.result()
    assert hook_count(model) == 0


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("part", [lambda m: m[0][0], lambda m: m[0], lambda m: m])
def test_after_ctrl_c_each_call_is_a_pass_again(part):
    model, x = nn.Sequential(nn.Sequential(nn.Tanh()), Apply(interrupt)), torch.randn(3)
    with hx.capture(model, "0.0") as acts:
        with pytest.raises(KeyboardInterrupt):
            model(x)
        model[1].function = torch.neg
        for n in range(3):
            part(model)(x + n)
            assert torch.equal(acts["0.0"], (x + n).tanh())


@pytest.mark.slow
def test_after_an_error_in_compiled_code_too():
    torch.compiler.reset()
    model = nn.Sequential(nn.Identity(), nn.Embedding(3, 2))
    with hx.capture(model, "0") as acts:
        with pytest.raises(IndexError):
            torch.compile(model, fullgraph=True, backend="aot_eager")(torch.tensor([3]))
        for n in range(2):
            model[0](torch.tensor(n))
            assert acts["0"] == n


def test_ctrl_c_right_after_a_write_does_not_shift_the_kept_passes(monkeypatch):
    model, inputs, write = nn.Identity(), list(torch.randn(5, 3)), ring.Ring.write
    with hx.capture(model, "", last=3) as acts:
        model(inputs[0])
        with monkeypatch.context() as patch:
            patch.setattr(ring.Ring, "write", lambda *args: interrupt(write(*args)))
            with pytest.raises(KeyboardInterrupt):
                model(inputs[1])
        model(inputs[2])
        assert acts.recent("")[0] is None
        for x in inputs[3:]:
            model(x)
    torch.testing.assert_close(acts.recent(""), inputs[2:])


@pytest.mark.parametrize("close", [False, True])
def test_freed_without_the_cycle_collector(observe, close):
    observe(mlp(), None)
    gc.collect()
    gc.disable()
    try:
        model = mlp()
        seen = observe(model, None, ALL_ATS)
        model(torch.randn(2, 8, requires_grad=True)).sum().backward()
        sink, model_alive = weakref.ref(seen.observer._attachment.sink), weakref.ref(model)
        if close:
            seen.observer.close()
        else:
            del model
            assert model_alive() is None
        del seen
        assert sink() is None
    finally:
        gc.enable()


def test_suspended_observers_go_on_as_they_were():
    model, x = nn.Sequential(nn.Tanh()), torch.randn(3)
    with hx.capture(model, "0") as acts, hx.watch(model) as mon, hx.watch(model) as paused:
        paused.pause()
        model(x)
        with observers_suspended():
            model(-x)
        assert torch.equal(acts["0"], x.tanh())
        model(x)
    assert (mon["0"].count, list(paused)) == (6, [])
