import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import pyhookext as hx
from tests.checkpoints import making
from tests.checkpoints.making import small, tied, trained

CPU, META = torch.device("cpu"), torch.device("meta")
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    name: str


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


@pytest.mark.parametrize(
    ("count", "asked", "expected"),
    [
        (0, "auto", "cpu"),
        (0, "cpu:0", "cpu"),
        (0, META, "meta"),
        (2, "auto", "cuda:0"),
        (2, "cuda", "cuda:0"),
        (2, " CUDA:1 ", "cuda:1"),
        (2, 1, "cuda:1"),
        (2, "1", "cuda:1"),
        (2, torch.device("cuda", 1), "cuda:1"),
    ],
)
def test_resolve(gpus, count, asked, expected):
    gpus(count)
    assert hx.resolve_device(asked) == torch.device(expected)


@pytest.mark.parametrize("asked", ["cuda:1", 1, -1, "cuda:256", "gpu", "", "cpu:3", "nn", "xpu"])
@pytest.mark.parametrize(("count", "there"), [(0, "cpu"), (1, "cpu, cuda:0")])
def test_errors_list_what_there_is(gpus, asked, count, there):
    gpus(count)
    with pytest.raises(hx.Error, match=f"one of: {there}.$"):
        hx.resolve_device(asked)


@pytest.mark.parametrize("asked", [None, True, 1.0, ["cpu"]])
def test_not_a_device(asked):
    with pytest.raises(TypeError, match="Expected a device"):
        hx.resolve_device(asked)


def test_containers_are_copied_and_keep_their_types():
    x, labels = torch.randn(2), torch.arange(2)
    batch = collections.defaultdict(list, a=[x, (x, None)], pair=Pair(x, labels), b=Batch(x, "n"))
    batch |= {"user": collections.UserDict(x=x), "packed": pack_sequence([x]), "text": "abc"}
    batch["self"] = batch
    moved = hx.move(batch, "meta", torch.half)
    assert hx.placement(batch).devices == [CPU]
    assert hx.placement(moved).devices == [META]
    assert {key: type(value) for key, value in moved.items()} == {
        k: type(v) for k, v in batch.items()
    }
    assert moved["a"][0] is moved["a"][1][0] is moved["b"].x is moved["user"]["x"]
    assert moved["self"] is moved
    assert (moved["pair"].x.dtype, moved["pair"].y.dtype) == (torch.half, torch.int64)
    assert moved["packed"].batch_sizes.device == CPU


def test_model_and_optimizer_in_place():
    model = small()
    model.register_buffer("phase", torch.ones(2, dtype=torch.cfloat))
    optimizer, parameters = trained(model), list(model.parameters())
    assert hx.move((model, optimizer), "cpu", torch.bfloat16) == (model, optimizer)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    state = optimizer.state[model.head.bias]
    assert model.head.bias.dtype == model.head.bias.grad.dtype == torch.bfloat16
    assert (state["exp_avg"].dtype, state["step"].dtype) == (torch.bfloat16, torch.float32)
    assert model.encoder[1].num_batches_tracked.dtype == torch.int64
    assert model.phase.dtype == torch.cfloat
    making.step(model, optimizer)


@pytest.mark.parametrize("fused", [False, True])
def test_step_goes_where_the_optimizer_needs_it(fused):
    model = small()
    state = hx.move(trained(model, fused=fused), "meta").state[model.head.bias]
    assert (state["exp_avg"].device, state["step"].device) == (META, META if fused else CPU)


def test_ties_survive():
    model = tied()
    model.embed.scale = model.out.scale = nn.Buffer(torch.ones(1))
    hx.move(model, "meta", torch.half)
    assert model.out.weight is model.embed.weight
    assert model.out.scale is model.embed.scale


def test_refused_moves_change_nothing():
    model = small()
    model.head.to("meta")
    with pytest.raises(hx.Error, match="meta device"):
        hx.move(model, "cpu", torch.half)
    with pytest.raises(hx.Error, match="floating-point dtype"):
        hx.move(model, "cpu", torch.int8)
    assert model.encoder[0].weight.dtype == torch.float32


def test_placement():
    model = tied()
    optimizer = trained(model)
    together = hx.placement({"model": nn.DataParallel(model).cpu(), "optimizer": optimizer})
    assert together.bytes == {CPU: 3 * 15 * 4}
    assert [tensor.name for tensor in together.tensors][:2] == [
        "embed.weight",
        "embed.weight.exp_avg",
    ]
    assert str(together).startswith("All on cpu (180 B).")

    lines = str(hx.placement(model, {"ids\x1b": torch.zeros(256, dtype=torch.int64, device=META)}))
    assert lines.splitlines() == [
        "Split over 2 devices: cpu (60 B), meta (2.0 KiB).",
        "Sequential  cpu   float32  1 tensor  60 B     embed.weight",
        "data        meta  int64    1 tensor  2.0 KiB  ids\\x1b",
    ]
    assert str(hx.placement([])) == "No tensors."
    assert hx.placement(nn.LazyLinear(2), torch.eye(4).to_sparse()).bytes == {CPU: 4 * (16 + 4)}


@pytest.mark.needs_cuda
def test_to_a_real_gpu_and_back():
    model = small()
    optimizer = trained(model)
    for device in ("auto", "cpu"):
        _, _, batch = hx.move((model, optimizer, [torch.randn(2, 3)]), device)
        assert hx.placement(model, optimizer, batch).devices == [hx.resolve_device(device)]
        making.step(model, optimizer)
