"""Stores that earlier releases wrote open whole, and can be resumed."""

import shutil
from pathlib import Path

import pytest
import torch

import pyhookext as hx
from pyhookext.errors import Notice
from tests.reference import assert_channels, assert_stats
from tests.store import stored_calls
from tests.store.making import assert_rows, contents, shard_files


def copy_of(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / name, tmp_path / name)


def test_version_1_that_broke_off(tmp_path):
    folder = copy_of("version1", tmp_path)
    stored = shard_files(folder)[0].stat().st_ino
    stored_calls.masked(folder)
    store = hx.open_store(folder)
    expected = torch.cat([x[mask.bool()] for x, mask in stored_calls.MASKED]).relu()
    places = torch.tensor([0, 0, 1, 1, 2, 2]), torch.tensor([0, 2, 0, 2, 1, 2])
    assert_rows(store["0"], (expected, *places))
    assert_channels(store.stats("0"), [expected], 1)
    assert shard_files(folder)[0].stat().st_ino == stored
    # An earlier release must not take it for one that it can read.
    assert '"version":2' in (folder / "rank-00000/manifest.jsonl").read_text()


@pytest.mark.parametrize("name", ["version1_ragged", "version2_ragged"])
def test_ragged_rows_and_two_calls(tmp_path, name):
    folder, weight = copy_of(name, tmp_path), stored_calls.Scale().weight.detach()
    store, before = hx.open_store(folder), contents(folder)
    for call, rows in enumerate(store.calls("scale")):
        tensors = [x * weight ** (call + 1) for x in stored_calls.RAGGED]
        torch.testing.assert_close(list(rows), [row.half() for x in tensors for row in x])
        assert_channels(rows.stats(), tensors, -1)
        assert (rows.samples.tolist(), rows.overflows) == ([0, 1, 2, 3, 4], call)
    with pytest.raises(KeyError, match="left out"):
        store["scale:1"]
    with pytest.warns(Notice, match="overflows"):
        assert len(stored_calls.ragged(folder).calls("scale")) == 2
    assert before.items() <= contents(folder).items()


def test_version_1_of_two_ranks(tmp_path, monkeypatch):
    folder = copy_of("version1_ranks", tmp_path)
    x = stored_calls.X[:, [0, 2, 1, 3]].transpose(0, 1).flatten(0, 1)
    samples = (torch.tensor([[0], [2], [1], [3]]) + torch.arange(3) * 10).flatten()

    def assert_whole(store):
        for at, expected in (("input", x), ("output", x.relu())):
            assert_rows(store.at(at)[""], (expected, samples, None))
            assert_stats(store.at(at).stats(""), expected)
        assert store.finished
        assert store.stats("").channels is None

    assert_whole(hx.open_store(folder))
    shard_files(folder)[2].unlink()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_whole(stored_calls.of_rank(folder, 1))
