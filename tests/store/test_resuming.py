"""Nothing is lost, and nothing is mixed."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pyhookext as hx
from pyhookext.errors import Notice
from pyhookext.store import drafts, writer
from pyhookext.store.fingerprints import fingerprint
from tests.reference import assert_channels
from tests.store.making import (
    Tagger,
    assert_rows,
    collect_texts,
    contents,
    count_calls,
    failing_after,
    kept_tokens,
    shard_files,
    texts,
)
from tests.support import mlp


def break_off(folder, count=5, error=RuntimeError):
    with pytest.raises(error, match="the loader failed"):
        collect_texts(folder, failing_after(count, texts(), error))


def assert_resumes(folder, passes):
    model, expected = Tagger(), kept_tokens(texts())
    calls = count_calls(model)
    store = collect_texts(folder, iter(texts()), model)
    assert (store.finished, len(calls)) == (True, passes)
    assert_rows(store["h.1"], expected)
    assert_channels(store.stats("h.1"), [expected[0]], 1)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("count", [0, 1, 5, 8])
def test_no_batch_is_run_twice_after_an_exception(tmp_path, count, error):
    break_off(tmp_path, count, error)
    assert_resumes(tmp_path, 8 - count)
    before = contents(tmp_path)
    assert_resumes(tmp_path, 0)
    assert contents(tmp_path) == before


def test_interrupt_in_the_middle_of_a_batch(tmp_path, monkeypatch):
    row_sums, calls = drafts.row_sums, iter(range(99))

    def interrupted(rows):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return row_sums(rows)

    monkeypatch.setattr(drafts, "row_sums", interrupted)
    with pytest.raises(KeyboardInterrupt):
        collect_texts(tmp_path)
    assert_resumes(tmp_path, 6)


def test_slow_run_writes_shards_that_are_not_full(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SECONDS_PER_SHARD", 0)
    collect_texts(tmp_path, shard_bytes=2**30)
    assert len(shard_files(tmp_path)) == 8


def test_unfinished_store_opens_with_a_warning(tmp_path):
    break_off(tmp_path)
    with pytest.warns(Notice, match="unfinished"):
        store = hx.open_store(tmp_path)
    assert not store.finished
    assert_rows(store["h.1"], kept_tokens(texts()[:5]))


def test_manifest_cut_after_its_first_line(tmp_path):
    collect_texts(tmp_path / "whole")
    text = (tmp_path / "whole/rank-00000/manifest.jsonl").read_bytes()
    ends = [place + 1 for place, byte in enumerate(text) if byte == ord("\n")]
    for length in [ends[0], *(end - 1 for end in ends[1:]), ends[2] + 9]:
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(length))
        (folder / "rank-00000/manifest.jsonl").write_bytes(text[:length])
        assert_resumes(folder, 8 - 2 * (text[:length].count(b"\n") - 1))
        assert_rows(hx.open_store(folder)["h.1"], kept_tokens(texts()))


def test_lost_shards_are_made_anew(tmp_path):
    collect_texts(tmp_path)
    first, _, third, _ = shard_files(tmp_path)
    first.unlink()
    third.write_bytes(third.read_bytes()[:-1])
    assert_resumes(tmp_path, 4)
    assert_resumes(tmp_path, 0)


def changed(key, number):
    batches = texts()
    batches[number][key][-1, -1] ^= 1
    return batches


def nudged():
    model = Tagger()
    bias = model.pool.bias.data
    bias[1] = torch.nextafter(bias[1], bias[1] + 1)
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "h.*"}, "layers 'h.1', not with 'h.0', 'h.1', 'h.2'"),
        ({"at": "input"}, "at="),
        ({"dtype": torch.float16}, "dtype=None, not with 'float16'"),
        ({"mask": None}, "a mask, not without"),
        ({"channel_dim": None}, "channel_dim="),
        ({"model": nudged()}, "other weights"),
        ({"resume": False}, "resume=False"),
        ({"batches": changed("ids", 4)}, "numbers 4 to 4"),
        ({"batches": changed("attention_mask", 3)}, "numbers 2 to 3"),
        ({"mask": lambda batch: batch["ids"] > 5}, "other data"),
        ({"ids": lambda batch: batch["ids"][:, 0]}, "other data"),
        ({"batches": texts()[::-1]}, "other data"),
        ({"batches": texts()[5:]}, "from its beginning"),
        ({"batches": texts()[:3]}, "ends after 3"),
    ],
)
def test_other_call_is_refused_and_changes_nothing(tmp_path, options, message):
    break_off(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(hx.Error, match=message):
        collect_texts(tmp_path, **options)
    assert contents(tmp_path) == before
    assert_resumes(tmp_path, 3)


def test_other_autocast_is_refused(tmp_path):
    break_off(tmp_path)
    with pytest.raises(hx.Error, match="autocast=None"), torch.autocast("cpu"):
        collect_texts(tmp_path)


def test_lost_shard_is_not_made_from_other_data(tmp_path):
    collect_texts(tmp_path)
    shard_files(tmp_path)[1].unlink()
    with pytest.raises(hx.Error, match="other data"):
        collect_texts(tmp_path, changed("ids", 3))
    assert len(shard_files(tmp_path)) == 3


def test_finished_store_takes_no_more(tmp_path):
    collect_texts(tmp_path)
    with pytest.raises(hx.Error, match="complete with 8"):
        collect_texts(tmp_path, texts(9))


def test_shuffling_loader_resumes_only_with_its_seed(tmp_path):
    model, x = mlp(), torch.randn(20, 8)

    def collect(seed):
        loader = DataLoader(x, 4, shuffle=True, generator=torch.Generator().manual_seed(seed))
        with pytest.warns(Notice, match="loader shuffles"):
            return hx.collect(model, loader, "fc1", tmp_path)

    assert torch.equal(collect(0)["fc1"][:], collect(0)["fc1"][:])
    with pytest.raises(hx.Error, match="same seed"):
        collect(1)


def test_model_that_overwrites_its_input(tmp_path):
    model, x = nn.Sequential(nn.ReLU(inplace=True)), torch.randn(4, 2)
    for _ in range(2):
        assert torch.equal(hx.collect(model, [x.clone()], "0", tmp_path)["0"][:], x.relu())


def test_fingerprint_sees_changes_of_a_large_tensor():
    x = torch.randn(301, 1001)
    nudges = []
    for place in (0, 150_000, x.numel() - 1):
        nudges.append(x.clone())
        nudges[-1].view(torch.int32).view(-1)[place] ^= 1
    swapped = x[[1, 0, *range(2, 301)]]
    others = [-x, x.flip(0), x.roll(2), x.roll(2 * 2039), x.view(1001, 301), x.view(torch.int32)]
    variants = [x, swapped, *nudges, *others]
    assert len(set(map(fingerprint, variants))) == len(variants)
    unaligned = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    assert fingerprint(x) == fingerprint(x.T.contiguous().T) == fingerprint(unaligned)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"words": ["a", str(n)]},
        lambda n: np.array([1, n]),
        lambda n: torch.eye(3).roll(n, 0).to_sparse(),
        lambda n: torch.tensor(1j * n).conj(),
        lambda n: torch.nested.nested_tensor([torch.ones(n), torch.ones(2)], layout=torch.jagged),
    ],
)
def test_fingerprint_of_other_inputs(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


@pytest.mark.parametrize(
    "name", ["notes.txt", ".git/config", "rank-00000/shard-000000.safetensors"]
)
def test_folder_that_holds_something_else(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(hx.Error, match="but found"):
        collect_texts(tmp_path)
    with pytest.raises(hx.Error, match="Cannot write"):
        collect_texts(tmp_path / name)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_files_put_beside_a_store_stay(tmp_path):
    break_off(tmp_path)
    (tmp_path / "labels.txt").write_text("mine")
    assert_resumes(tmp_path, 3)
    assert (tmp_path / "labels.txt").read_text() == "mine"
