"""Rows, batches, workers, and files that are damaged."""

import copy
import os
import resource
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import pyhookext as hx
from pyhookext.errors import Notice
from tests.store.making import assert_rows, collect_texts, kept_tokens, shard_files, texts
from tests.support import Apply


def counting(count):
    """Rows that say which they are."""
    return torch.arange(count * 4.0).view(count, 4) / 4


def store_of(x, folder, per_shard):
    return hx.collect(nn.Identity(), x.split(per_shard), "", folder, shard_bytes=1)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return store_of(counting(100), tmp_path_factory.mktemp("store"), 17)[""]


@pytest.mark.parametrize(
    "index",
    [
        *(0, 17, -1, torch.tensor(5), slice(10, 60, 7), slice(5, 2)),
        *([99, 3, 3, -50], torch.arange(100) > 80),
    ],
)
def test_indexing_is_a_tensors(rows, index):
    assert torch.equal(rows[index], counting(100)[index])


@pytest.mark.parametrize(
    ("indices", "error"), [([100, -101, [0, -101]], IndexError), (["a", 1.0, (1, 2)], TypeError)]
)
def test_bad_index(rows, indices, error):
    for index in indices:
        with pytest.raises(error) as caught:
            rows[index]
        assert isinstance(caught.value, hx.Error)


def test_rows_are_the_readers_own(rows):
    for read in (rows[3], rows[:5], next(rows.batches(5)), rows.samples):
        read.zero_()
    assert_rows(copy.deepcopy(rows), (counting(100), torch.arange(100), None))
    assert_rows(rows, (counting(100), torch.arange(100), None))


@given(st.integers(1, 120), st.booleans(), st.booleans(), st.sampled_from([1, 2000, 2**18, 2**27]))
def test_batches_have_each_row_once(rows, size, shuffle, drop_last, buffer_bytes):
    options = {"shuffle": shuffle, "drop_last": drop_last, "buffer_bytes": buffer_bytes}
    batches = list(rows.batches(size, indices=True, **options))
    rest = [100 % size] if 100 % size and not drop_last else []
    assert [len(each.rows) for each in batches] == [size] * (100 // size) + rest
    seen = [sample for each in batches for sample in each.samples.tolist()]
    assert len(set(seen)) == len(seen)
    assert shuffle or seen == list(range(len(seen)))
    assert all(torch.equal(each.rows, counting(100)[each.samples]) for each in batches)


def test_shuffled_tokens_keep_their_indices(tmp_path):
    expected, samples, tokens = kept_tokens(texts())
    for batch in collect_texts(tmp_path).batches("h.1", 9, shuffle=True, indices=True):
        for row, sample, token in zip(*batch, strict=True):
            assert torch.equal(row[None], expected[(samples == sample) & (tokens == token)])


def test_shuffle_goes_by_its_seed_and_across_shards(tmp_path):
    store, state = store_of(counting(100_003), tmp_path, 10_000), torch.get_rng_state()

    def order(seed):
        batches = store.batches("", 500, shuffle=True, seed=seed, buffer_bytes=2**19)
        return torch.cat(list(batches))[:, 0].long()

    first = order(0)
    assert torch.equal(first.sort().values, torch.arange(100_003))
    assert torch.equal(first, order(0))
    assert (first == order(1)).sum() < 100
    assert (first.diff() == 1).sum() < 100
    for batch in first[:100_000].split(500):
        assert torch.bincount(batch // 10_000)[:10].min() > 15
    assert torch.equal(torch.get_rng_state(), state)


def test_one_seed_shuffles_every_layer_alike(tmp_path):
    model = nn.Sequential(nn.Identity(), Apply(lambda x: x.repeat(1, 16)))
    store = hx.collect(model, counting(70_001).split(9000), ["0", "1"], tmp_path, shard_bytes=1)
    options = {"shuffle": True, "seed": 3}
    narrow = torch.cat(list(store.batches("0", 1000, **options)))
    wide = torch.cat(list(store.batches("1", 777, buffer_bytes=2**20, **options)))
    assert torch.equal(narrow.repeat(1, 16), wide)
    together = zip(*store.batches(["1", "0"], 4096, buffer_bytes=2**22, **options), strict=True)
    torch.testing.assert_close(list(map(torch.cat, together)), [wide, narrow], rtol=0, atol=0)


def test_several_layers_with_their_indices(tmp_path):
    with pytest.warns(Notice, match="does not fit"):
        store = collect_texts(tmp_path, layers=["h.0", "h.1", "pool"])
    ((rows, *places),) = store.batches(["h.0", "h.1"], 2**62, indices=True)
    for name, found in zip(["h.0", "h.1"], rows, strict=True):
        torch.testing.assert_close((found, *places), kept_tokens(texts(), name))
    for names, message in ((["h.0", "pool"], "same samples"), ([], "at least one")):
        with pytest.raises(hx.Error, match=message):
            store.batches(names, 4)


def test_layers_that_saw_other_samples_are_not_paired(tmp_path):
    class Either(nn.Sequential):
        def forward(self, x):
            return self[int(x[0, 0] > 5)](x)

    model = Either(nn.Identity(), nn.Identity())
    store = hx.collect(model, counting(12).split(6), ["0", "1"], tmp_path)
    with pytest.raises(hx.Error, match="same samples"):
        next(store.batches(["0", "1"], 4))


def test_damage_to_one_layer_spares_the_others(tmp_path):
    x = torch.randn(4, 8)
    store = hx.collect(nn.Sequential(nn.Identity(), nn.Tanh()), [x], ["0", "1"], tmp_path)
    assert torch.equal(store["0"][:], x)
    (path,) = shard_files(tmp_path)
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(x.numpy().tobytes()))
        file.write(b"else")
    assert torch.equal(store["1"][:], x.tanh())
    with pytest.raises(hx.Error, match="rows of '0' fail"):
        store["0"][0]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers(rows, start):
    rows[0]  # The workers inherit a shard that is mapped.
    workers = 2 if start == "fork" else 1
    loader = DataLoader(rows, 16, shuffle=True, num_workers=workers, multiprocessing_context=start)
    found = torch.cat(list(loader))
    assert torch.equal(found[found[:, 0].argsort()], counting(100))


@pytest.mark.slow
def test_more_shards_than_file_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    x, limits = counting(1100), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        rows = store_of(x, tmp_path, 1)[""]
        assert torch.equal(torch.stack(list(rows)), x)
        assert torch.equal(next(rows.batches(1100, shuffle=True)).sort(0).values, x)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(shard_files(tmp_path)) == 1100


def read_all(folder):
    rows = hx.open_store(folder)["h.1"]
    return rows[:], rows.samples, rows.tokens, rows.stats()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-4]),
        lambda path: path.write_bytes(path.read_bytes()[:-64] + bytes(64)),
        lambda path: path.write_bytes(path.with_name("shard-000000.safetensors").read_bytes()),
    ],
)
def test_damaged_shard_is_named_and_the_others_read(tmp_path, damage):
    collect_texts(tmp_path)
    damage(shard_files(tmp_path)[-1])
    store = hx.open_store(tmp_path)
    assert torch.equal(store["h.1"][0], kept_tokens(texts())[0][0])
    for read in (
        lambda: store["h.1"][-1],
        lambda: list(store.batches("h.1", 8)),
        lambda: list(store.batches("h.1", 8, shuffle=True)),
    ):
        with pytest.raises(hx.Error, match=r"shard-000003\.safetensors is (damaged|missing)"):
            read()


def test_flipped_bit_anywhere_in_a_shard(tmp_path):
    collect_texts(tmp_path, texts(1))
    (path,) = shard_files(tmp_path)
    whole = path.read_bytes()
    for place in range(0, len(whole), 13):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with pytest.raises(hx.Error, match=r"shard-000000\.safetensors is damaged"):
            read_all(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":2', '"version":3', "Upgrade"),
        ('"format":"pyhookext.store"', '"format":"other"', "Line 1 "),
        ('"rank":0', '"rank":3', "rank 3 of 1"),
        ('"number":1', '"number":2', "Line 3 "),
        ('"number":1', '"number":"../1"', "Line 3 "),
        ('"dtype":"float32"', '"dtype":"load"', "Line 2 "),
        ('"dtype":"float32"', '"dtype":"int32"', "other rows"),
        ('"shape":[6]', '"shape":[3]', "other rows"),
        ('"rows":', '"rows":1', "other rows"),
        ('"skipped":[]}', '"skipped":[]', "Line 2 "),
    ],
)
def test_damaged_manifest(tmp_path, old, new, message):
    collect_texts(tmp_path)
    path = tmp_path / "rank-00000" / "manifest.jsonl"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(hx.Error, match=message):
        read_all(tmp_path)


def test_what_is_not_there(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError) as caught:
            hx.open_store(path)
        assert isinstance(caught.value, hx.Error)
    store = collect_texts(tmp_path)
    with pytest.raises(KeyError, match=r"closest names are 'h\.1'"):
        store.stats("h.2")
    with pytest.raises(KeyError, match="only 'output'"):
        store.at("input")
    with pytest.raises(hx.Error, match="at least 1"):
        store.batches("h.1", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_folder_whose_name_is_not_utf_8(tmp_path):
    assert_rows(collect_texts(tmp_path / os.fsdecode(b"\xff"))["h.1"], kept_tokens(texts()))


def test_store_outlives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = collect_texts("new/acts")
    monkeypatch.chdir(tmp_path / "new")
    assert_rows(store["h.1"], kept_tokens(texts()))
