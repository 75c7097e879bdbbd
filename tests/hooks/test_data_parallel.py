import copy
import functools
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pyhookext as hx
from examples import middle_feature
from tests.observers import ENTRY_POINTS, Seen
from tests.reference import assert_stats
from tests.replicas import HARDWARE, LastShardFirst, Machine, numbered
from tests.support import Apply, mlp

same = functools.partial(assert_close, rtol=0, atol=0, check_device=False)


@pytest.fixture(params=HARDWARE)
def machine(request, monkeypatch):
    return Machine(request.param, monkeypatch)


def exact_model():
    """Its results do not depend on how the batch is split, or on the device."""
    model = nn.Sequential(Apply(lambda x: x * 2), nn.ReLU(), Apply(torch.square))
    model.register_buffer("anchor", torch.zeros(1))
    return model


@pytest.mark.parametrize("kind", ENTRY_POINTS)
@pytest.mark.parametrize("attach_first", [False, True])
@pytest.mark.parametrize(
    ("ids", "batch"), [([0, 1], 8), ([0, 0], 7), ([2, 0, 1], 10), ([0, 1, 2, 3], 5), ([0, 1], 1)]
)
def test_batch_order_with_the_last_shard_first(machine, kind, attach_first, ids, batch):
    model, x = LastShardFirst(exact_model(), batch), numbered(batch).requires_grad_()
    attach = functools.partial(Seen, kind, layers="inner.1", at=("output", "grad_output"))
    seen = attach(model) if attach_first else None
    wrapper = machine.wrap(model, ids)
    seen = seen or attach(wrapper)
    wrapper(x).sum().backward()
    seen.check("inner.1", "output", (2 * x).relu())
    seen.check("inner.1", "grad_output", 2 * (2 * x).relu())


def test_a_plain_list_hook_gets_the_order_wrong(machine):
    model, x, kept = LastShardFirst(exact_model(), 8), numbered(8), []
    model.inner[0].register_forward_hook(lambda _, __, output: kept.append(output.cpu()))
    machine.wrap(model, [0, 1])(x)
    assert not torch.equal(torch.cat(kept), 2 * x)
    assert torch.equal(torch.cat(kept[::-1]), 2 * x)


@pytest.mark.parametrize("forced", [False, True])
def test_a_thousand_passes_on_eight_replicas(machine, forced):
    model = LastShardFirst(exact_model(), 23) if forced else exact_model()
    name, wrapper = "inner.0" if forced else "0", machine.wrap(model, range(8))
    batches = [numbered(23 if forced else 16 + n % 9) for n in range(1000)]
    with hx.capture(wrapper, name) as acts, hx.watch(wrapper, name) as mon:
        for x in batches:
            wrapper(x)
            same(acts[name], 2 * x)
    assert_stats(mon[name], 2 * torch.cat(batches))


def test_dim_and_shards(machine):
    wrapper, x = machine.wrap(exact_model(), [0, 1, 2], dim=1), torch.randn(2, 7, 3)
    with hx.capture(wrapper, "0", last=2) as acts:
        wrapper(x[:, :2])
        output = wrapper(x)
    same(acts["0"], 2 * x)
    assert acts["0"].device == output.device
    same(acts.shards("0"), (2 * x).chunk(3, 1))
    same(acts.recent("0"), [2 * x[:, :2], 2 * x])


@pytest.mark.needs_cuda
def test_output_device():
    wrapper = nn.DataParallel(mlp().cuda(), [0, 0], output_device=torch.cuda.device_count() - 1)
    with hx.capture(wrapper, "fc1") as acts:
        output = wrapper(torch.randn(4, 8))
    assert acts["fc1"].device == output.device


def test_a_wrapper_inside_a_larger_model_called_twice(machine):
    class Siamese(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.head = machine.wrap(exact_model(), [0, 1]), nn.Identity()

        def forward(self, a, b):
            return self.head(self.tower(a).sum() + self.tower(b).sum())

    model, a, b = Siamese(), torch.randn(4, 2), torch.randn(3, 2)
    with hx.capture(model, ["tower.0", "head"]) as acts:
        for _ in range(2):
            output = model(a, b)
    same(acts.calls("tower.0"), [2 * a, 2 * b])
    same(acts["head"], output)


def test_shards_that_cannot_be_joined(machine):
    model = nn.Sequential(Apply(lambda x: x @ x.T), Apply(torch.sum))
    model.register_buffer("anchor", torch.zeros(1))
    wrapper = machine.wrap(model, [0, 1])
    with hx.capture(wrapper, None) as acts:
        wrapper(torch.ones(5, 1))
    with pytest.raises(ValueError, match=r"\(3, 3\), \(2, 2\). Use shards"):
        acts["0"]
    assert acts["1"].tolist() == [9, 4]


def test_a_layer_that_only_some_replicas_run(machine):
    class Sometimes(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = exact_model()

        def forward(self, x):
            return self.layer(x) if x[0, 0] > 0 else x

    wrapper, x = machine.wrap(Sometimes(), [0, 1]), numbered(4)
    with hx.capture(wrapper, "layer.0") as acts:
        wrapper(x + 1)
        wrapper(x)
    with pytest.raises(ValueError, match="all 2 replicas"):
        acts["layer.0"]
    same(acts.shards("layer.0"), [None, 2 * x[2:]])


def test_a_module_that_returns_its_own_middle_feature(machine):
    block, x = middle_feature.Block().eval(), torch.randn(7, 3, 8, 8)
    twin = copy.deepcopy(block)
    nn.init.normal_(twin.conv.weight)
    for each in (block, twin):
        expected = each.norm(each.conv(x))
        (expected_grad,) = torch.autograd.grad(expected.square().sum(), each.conv.weight)
        output, middle = machine.wrap(each, [0, 1, 2])(x)
        middle.square().sum().backward()
        close = functools.partial(assert_close, rtol=5e-3, atol=5e-3, check_device=False)
        close(middle, expected)
        close(output, nn.functional.leaky_relu(expected, 0.1))
        close(each.conv.weight.grad / 100, expected_grad / 100)


def test_a_mask_is_split_with_the_batch(machine):
    wrapper, x = machine.wrap(exact_model(), [0, 1, 2]), torch.randn(7, 5, 4, requires_grad=True)
    mask = torch.rand(7, 5) < 0.5
    with hx.watch(wrapper, "1") as mon:
        mon.mask(mask)
        wrapper(x).sum().backward()
    assert_stats(mon["1"], (2 * x).relu()[mask])
    assert_stats(mon.at("grad_output")["1"], 2 * (2 * x).relu()[mask])


def test_a_capture_that_is_made_inside_forward(machine):
    attached, finished = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)

    class Extractor(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = exact_model()

        def forward(self, x):
            with hx.capture(self.backbone, "0") as acts:
                attached.wait()
                self.backbone(x)
                finished.wait()
            return acts["0"]

    wrapper = machine.wrap(Extractor(), [0, 1, 2])
    for x in torch.randn(20, 6, 2):
        same(wrapper(x), 2 * x)


def test_parallel_apply_on_its_own_is_announced(monkeypatch):
    Machine("cpu", monkeypatch)
    model = nn.Identity()
    with hx.capture(model, ""), pytest.warns(UserWarning, match="without DataParallel"):
        nn.parallel.parallel_apply([model, model], list(torch.ones(2, 3)), devices=[0, 1])
