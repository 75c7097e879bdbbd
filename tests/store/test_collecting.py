"""What ends up in a store, against plain hooks."""

import re
import threading
import time

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyhookext as hx
from pyhookext.errors import Notice
from pyhookext.store import writing
from tests.reference import assert_channels, assert_same_bits, assert_stats
from tests.store.making import (
    IGNORING_THE_HINT,
    Tagger,
    assert_rows,
    collect_texts,
    kept_tokens,
    outputs,
    shard_files,
    texts,
)
from tests.support import Apply, hook_count, mlp

pytestmark = IGNORING_THE_HINT


def identity(name="x"):
    model = nn.Sequential()
    model.add_module(name, nn.Identity())
    return model


@pytest.mark.parametrize("shard_bytes", [1, 4000, 2**26])
def test_rows_are_the_kept_tokens(tmp_path, shard_bytes):
    # An in-place ReLU follows h.0.0.
    store = collect_texts(tmp_path, layers=["h.1", "h.0.0"], shard_bytes=shard_bytes)
    assert list(store) == ["h.0.0", "h.1"]
    for name, rows in hx.open_store(tmp_path).items():
        assert_rows(rows, kept_tokens(texts(), name))
    assert len(shard_files(tmp_path)) == (1 if shard_bytes == 2**26 else 8)


@pytest.mark.parametrize(
    "pack", [lambda x: x, lambda x: (x, "label"), lambda x: [x], lambda x: ({"input": x}, 0)]
)
def test_rows_are_samples_without_a_mask(tmp_path, pack):
    model, x = mlp(), torch.randn(10, 8)
    batches = [*x.split(4), x[:0]]
    store = hx.collect(model, map(pack, batches), "act", tmp_path, at=("output", "input"))
    before = torch.cat([model.fc1(each) for each in batches])
    assert_rows(store["act"], (before.relu(), torch.arange(10), None))
    assert torch.equal(store.at("input")["act"][:], before)


def test_stats_have_channels_and_leave_padding_out(tmp_path):
    batches = texts()
    tensors = [each for (each,) in outputs(Tagger(), "h.1", batches)]
    masks = [each["attention_mask"] for each in batches]
    assert_channels(collect_texts(tmp_path).stats("h.1"), tensors, -1, masks)


def test_images_have_their_channels_first(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 5, 3)).to(memory_format=torch.channels_last)
    batches = torch.randn(6, 3, 7, 8).split(4)
    store = hx.collect(model, batches, "0", tmp_path / "a")
    expected = [each for (each,) in outputs(model, "0", batches)]
    assert torch.equal(store["0"][:], torch.cat(expected))
    assert_channels(store.stats("0"), expected, 1)
    plain = hx.collect(model, batches, "0", tmp_path / "b", channel_dim=None)
    assert plain.stats("0").channels is None


@pytest.mark.parametrize("shard_bytes", [1, 2**26])
@pytest.mark.parametrize("channel_dim", [-1, 1])
def test_lengths_may_change_without_a_mask(tmp_path, shard_bytes, channel_dim):
    store = collect_texts(tmp_path, mask=None, shard_bytes=shard_bytes, channel_dim=channel_dim)
    rows, tensors = store["h.1"], [each for (each,) in outputs(Tagger(), "h.1", texts())]
    expected = [row for tensor in tensors for row in tensor]
    torch.testing.assert_close(list(rows), expected, rtol=0, atol=0)
    loaded = [row for batch in DataLoader(rows, 5, collate_fn=list) for row in batch]
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert_stats(rows.stats(), *tensors)
    assert (rows.stats().channels is None) == (channel_dim == 1)
    with pytest.raises(hx.Error, match="mask="):
        store.batches("h.1", 4)


@pytest.mark.parametrize(
    ("pack", "mask"),
    [
        (lambda b: b, lambda b: b["attention_mask"].bool()),
        (lambda b: (b["ids"], b["attention_mask"]), 1),
        (lambda b: (b, "label"), "attention_mask"),
        (lambda b: {"ids": b["ids"], "not_an_argument": b["attention_mask"]}, "not_an_argument"),
    ],
)
def test_ways_to_give_the_mask(tmp_path, pack, mask):
    assert_rows(collect_texts(tmp_path, map(pack, texts()), mask=mask)["h.1"], kept_tokens(texts()))


def test_mask_of_samples_and_own_ids(tmp_path):
    x = torch.randn(9, 2)
    loader = DataLoader(TensorDataset(x, torch.arange(9) * 10), 4)
    store = hx.collect(identity(), loader, "x", tmp_path, mask=lambda b: b[1] >= 50, ids=1)
    assert_rows(store["x"], (x[5:], torch.tensor([50, 60, 70, 80]), None))


def test_mask_that_keeps_nothing(tmp_path):
    store = collect_texts(tmp_path, mask=lambda batch: batch["ids"] < 0)
    assert len(store["h.1"]) == store.stats("h.1").count == 0
    assert list(store.batches("h.1", 4, shuffle=True)) == []
    assert store["h.1"][:].shape == (0, 6)


def test_layer_that_the_mask_does_not_fit_keeps_samples(tmp_path):
    # In the last batch the mask has the shape of pool's output, by chance.
    batches = [*texts(), {name: each[:, :2] for name, each in texts()[0].items()}]
    with pytest.warns(Notice, match="does not fit the output of 'pool'"):
        store = collect_texts(tmp_path, batches, layers=["h.1", "pool"])
    pooled = torch.cat([each for (each,) in outputs(Tagger(), "pool", batches)])
    assert_rows(store["pool"], (pooled, torch.arange(27), None))
    assert (store["h.1"].masked, store["pool"].masked) == (True, False)


def test_mask_that_stops_fitting(tmp_path):
    batches = texts()
    batches[5]["attention_mask"] = torch.ones(3, 9)
    with pytest.raises(hx.Error, match=r"\(3, 9\).*\(3, 6, 6\)"):
        collect_texts(tmp_path, batches)


def test_layer_with_several_tensors(tmp_path):
    model = nn.Sequential(Apply(lambda x: (x + 1, {"twice": x * 2, "table": x.new_ones(7)})))
    x = torch.randn(6, 2)
    with pytest.warns(Notice, match="leaves out the output '0:1.table'"):
        store = hx.collect(model, x.split(3), "0", tmp_path)
    assert list(store) == ["0", "0:1.twice"]
    torch.testing.assert_close([rows[:] for rows in store.values()], [x + 1, x * 2])
    with pytest.raises(KeyError, match=r"left out.*3 samples.*\(7,\)"):
        store["0:1.table"]


def test_layer_called_twice(tmp_path):
    shared = nn.Linear(2, 2)
    model, x = nn.Sequential(shared, nn.Tanh(), shared), torch.randn(6, 2)
    store = hx.collect(model, x.split(3), "0", tmp_path)
    torch.testing.assert_close([rows[:] for rows in store.calls("0")], [shared(x), model(x)])
    with pytest.raises(hx.Error, match=r"store\.calls\('0'\)"):
        store["0"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_encoder_that_drops_its_padding(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2)
    x, kept = torch.randn(3, 5, 8), torch.arange(5) < torch.tensor([[2], [4], [1]])
    batches = [{"src": x, "src_key_padding_mask": ~kept}] * 2
    store = hx.collect(model, batches, "layers.0", tmp_path, mask=lambda _: kept)
    expected = model.layers[0](x, src_key_padding_mask=~kept)[kept]
    torch.testing.assert_close(store["layers.0"][:], expected.repeat(2, 1))


@pytest.mark.parametrize("shape", [(), (3,), (2, 4), (0,)])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]
)
def test_any_dtype_and_row_shape(tmp_path, dtype, shape):
    x = (torch.randn((7, *shape)) * 5).to(dtype)
    rows = hx.collect(identity(), x.split(2), "x", tmp_path, shard_bytes=3000)["x"]
    assert_same_bits(rows[:], x)
    assert_same_bits(rows[-2], x[-2])
    ((shuffled, samples, _),) = rows.batches(7, shuffle=True, indices=True)
    assert_same_bits(shuffled, x[samples])


def test_cast_that_overflows_is_reported(tmp_path):
    x = torch.tensor([[1.0, 65504.0], [7e4, -1e9], [torch.inf, torch.nan], [2.0, 1e5]])
    with pytest.warns(Notice, match="'x' overflows torch.float16") as notices:
        hx.collect(identity(), x.split(1), "x", tmp_path, dtype=torch.float16, shard_bytes=1)
    rows = hx.open_store(tmp_path)["x"]
    assert (len(notices), rows.overflows) == (1, 3)
    assert_same_bits(rows[:], x.half())
    assert_stats(rows.stats(), x)


def test_cast_leaves_integers(tmp_path):
    store = collect_texts(tmp_path, layers="embed", at=("input", "output"), dtype=torch.bfloat16)
    assert store["embed"].dtype == torch.int64
    assert store.at("output")["embed"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["/tmp/x", "a\\b", "__metadata__", "né\n" * 100])
def test_layer_names_never_become_paths(tmp_path, name):
    x = torch.randn(2, 2)
    assert torch.equal(hx.collect(identity(name), [x], name, tmp_path)[name][:], x)
    assert shard_files(tmp_path) == [tmp_path / "rank-00000" / "shard-000000.safetensors"]


def test_shards_open_with_safetensors(tmp_path):
    collect_texts(tmp_path)
    shards = [safetensors.torch.load_file(path) for path in shard_files(tmp_path)]
    for field, expected in zip(("rows", "samples", "tokens"), kept_tokens(texts()), strict=True):
        assert torch.equal(torch.cat([each[f"h.1/output/0/{field}"] for each in shards]), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_model_is_left_as_it_was(tmp_path, fails):
    model = Tagger()
    model.h[1].eval()
    model.h[1][2].train()
    modes, batches = [each.training for each in model.modules()], texts()
    if fails:
        batches[3]["ids"] += 100
        with pytest.raises(IndexError):
            collect_texts(tmp_path, batches, model)
    else:
        collect_texts(tmp_path, batches, model)
    assert [each.training for each in model.modules()] == modes
    assert hook_count(model) == 0
    assert torch.is_grad_enabled()
    assert not any(each.name.startswith("pyhookext-store") for each in threading.enumerate())


def test_under_inference_mode(tmp_path):
    with torch.inference_mode():
        rows = collect_texts(tmp_path)["h.1"]
    assert_rows(rows, kept_tokens(texts()))


def test_slow_disk_holds_the_model_back(tmp_path, monkeypatch):
    write, leads = writing.write_shard, []
    monkeypatch.setattr(writing, "write_shard", lambda *a: time.sleep(0.02) or write(*a))

    def batches():
        for number, batch in enumerate(texts(12)):
            leads.append(number - len(shard_files(tmp_path)))
            yield batch

    collect_texts(tmp_path, batches(), shard_bytes=1)
    assert max(leads) <= 1


@pytest.mark.parametrize("progress", [True, False])
def test_progress_bar(tmp_path, capsys, monkeypatch, progress):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    collect_texts(tmp_path, progress=progress)
    assert ("8/8" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "at least one batch"),
        ({"batches": texts()[0]}, "iterable of batches"),
        ({"batches": ["text"]}, "each batch to be a tensor"),
        ({"layers": []}, "at least one layer"),
        ({"layers": "h.7"}, "closest names"),
        ({"layers": "h"}, "never called"),
        ({"layers": "pool"}, "mask's shape (3, 4)"),
        ({"at": "grad_output"}, "'input', 'output'"),
        ({"dtype": torch.int8}, "float type"),
        ({"mask": "padding"}, "'ids', 'attention_mask'"),
        ({"mask": "ids"}, "mask of 0 and 1"),
        ({"mask": torch.ones(3, 4)}, "key of the batch or a function"),
        ({"mask": lambda batch: batch["attention_mask"].T}, "batch's 4 samples"),
        ({"ids": lambda batch: batch["ids"]}, "one integer for each"),
        ({"dtype": torch.float4_e2m1fn_x2}, "cannot hold"),
        ({"stop_early": "no"}, "to be a bool"),
        ({"batch_dim": -1}, "at least 0"),
        ({"shard_bytes": 0}, "at least 1"),
        ({"channel_dim": "last"}, "channel_dim"),
    ],
)
def test_bad_call_is_refused_and_the_right_one_then_works(tmp_path, options, message):
    with pytest.raises(hx.Error, match=re.escape(message)):
        collect_texts(tmp_path, **options)
    assert collect_texts(tmp_path, resume=False).finished


def test_layer_that_never_runs(tmp_path):
    model = Tagger()
    model.unused = nn.ReLU()
    with pytest.raises(hx.Error, match="did not run at all"):
        collect_texts(tmp_path, model=model, layers="unused")
    with pytest.raises(KeyError, match="did not run"):
        collect_texts(tmp_path, model=model, layers=["unused", "h.1"])["unused"]


@pytest.mark.needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_on_a_gpu(tmp_path, dtype):
    model, batches = Tagger().cuda(), texts(40, size=2048)
    store = collect_texts(tmp_path, batches, model, dtype=dtype, shard_bytes=2**20)
    tensors = [each for (each,) in outputs(model, "h.1", hx.move(batches, "cuda"))]
    masks = [each["attention_mask"].bool() for each in batches]
    expected = torch.cat([x.cpu()[mask] for x, mask in zip(tensors, masks, strict=True)])
    assert torch.equal(store["h.1"][:], expected.to(dtype))
    assert_channels(store.stats("h.1"), tensors, -1, masks)
