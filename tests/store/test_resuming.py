"""Nothing is lost, and nothing is mixed."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pyhookext as hx
from pyhookext.errors import Notice
from pyhookext.store import writing
from pyhookext.store.fingerprints import fingerprint
from tests.reference import assert_channels
from tests.store.making import (
    IGNORING_THE_HINT,
    Tagger,
    assert_rows,
    collect_texts,
    contents,
    failing_after,
    kept_tokens,
    shard_files,
    texts,
)
from tests.support import Apply, mlp

pytestmark = IGNORING_THE_HINT


def break_off(folder, count=5, error=RuntimeError):
    with pytest.raises(error, match="the loader failed"):
        collect_texts(folder, failing_after(count, texts(), error))


def assert_resumes(folder, passes):
    """`passes` counts the batches that were not stored. One that was is run again."""
    model, expected = Tagger(), kept_tokens(texts())
    sizes = []
    model.embed.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    store = collect_texts(folder, iter(texts()), model)
    # The one trial pass has two samples.
    assert (store.finished, sizes.count(3), sizes.count(2)) == (True, min(passes + 1, 8), 1)
    assert_rows(store["h.1"], expected)
    assert_channels(store.stats("h.1"), [expected[0]], 1)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("count", [0, 1, 5, 8])
def test_only_one_batch_is_run_twice_after_an_exception(tmp_path, count, error):
    break_off(tmp_path, count, error)
    assert_resumes(tmp_path, 8 - count)
    before = contents(tmp_path)
    assert_resumes(tmp_path, 0)
    assert contents(tmp_path) == before


def test_interrupt_in_the_middle_of_a_batch(tmp_path, monkeypatch):
    checksums, calls = writing.checksums, iter(range(99))

    def interrupted(*rows):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return checksums(*rows)

    monkeypatch.setattr(writing, "checksums", interrupted)
    with pytest.raises(KeyboardInterrupt):
        collect_texts(tmp_path)
    assert_resumes(tmp_path, 6)


def test_slow_run_writes_shards_that_are_not_full(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SECONDS_PER_SHARD", 0)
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


def activated(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), activation)


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (nn.ReLU(), "differs from the stored rows"),
        (nn.GELU("tanh"), "differs from the stored rows"),
        (Apply(lambda x: nn.functional.gelu(x) / (x > 0)), "stored"),
        (Apply(lambda x: nn.functional.gelu(x)[:, :5]), "other rows"),
        (Apply(lambda x: (nn.functional.gelu(x), x)), "'1:1' is not among"),
    ],
)
def test_other_code_is_refused_and_changes_nothing(tmp_path, changed, message, lost):
    # The mask keeps nothing of the first batch.
    batches = [(torch.randn(3, 4), torch.arange(3) < number) for number in (0, 1, 2, 3)]
    options = {"layers": "1", "to": tmp_path, "mask": 1, "shard_bytes": 1}
    hx.collect(activated(nn.GELU()), batches, **options)
    if lost:
        shard_files(tmp_path)[1].unlink()
    before = contents(tmp_path)
    with pytest.raises(hx.Error, match=f"was run again.*{message}"):
        hx.collect(activated(changed), batches, **options)
    assert contents(tmp_path) == before
    assert len(hx.collect(activated(nn.GELU()), batches, **options)["1"][:]) == 6


def test_tensor_that_the_layer_has_stopped_giving_is_missed(tmp_path):
    hx.collect(Apply(lambda x: (x, x)), [torch.eye(3)], "", tmp_path)
    with pytest.raises(hx.Error, match="':1' is missing"):
        hx.collect(Apply(lambda x: x), [torch.eye(3)], "", tmp_path)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_rounding_is_no_change_of_code(tmp_path, dtype):
    batches = [torch.randn(64, 512)]
    batches[0][0, :2] = torch.tensor([torch.nan, torch.inf])
    for factor in (1, 1 + 1e-6):
        model = Apply(lambda x, factor=factor: x * factor)
        assert hx.collect(model, batches, "", tmp_path, dtype=dtype).finished
    with pytest.raises(hx.Error, match="differs"):
        hx.collect(Apply(lambda x: x * 1.02), batches, "", tmp_path, dtype=dtype)


def test_model_that_draws_random_numbers_is_compared_roughly(tmp_path):
    batches = [torch.randn(4, 64)]

    def collect(offset):
        model = Apply(lambda x: x + offset + 0.01 * torch.randn_like(x))
        return hx.collect(model, batches, "", tmp_path, batch_dim=0)

    collect(0)
    with pytest.warns(Notice, match="draws random numbers"):
        assert collect(0).finished
    with pytest.raises(hx.Error, match="differs"):
        collect(1)


def test_what_a_killed_run_left_is_cleared(tmp_path):
    break_off(tmp_path, 8)
    kept = shard_files(tmp_path)
    for name in ("shard-000004.safetensors", ".shard-000004.safetensors.0a1b.tmp", ".tmpAb12Cd"):
        (tmp_path / "rank-00000" / name).write_bytes(b"half")
    assert_resumes(tmp_path, 0)
    assert {each.name for each in set(contents(tmp_path)) - set(kept)} <= {"lock", "manifest.jsonl"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + b"\n",
        lambda text: text.replace(b"\n", b"\r\n \r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
    ],
)
def test_manifest_that_an_editor_saved(tmp_path, edit):
    break_off(tmp_path)
    path = tmp_path / "rank-00000/manifest.jsonl"
    path.write_bytes(edit(path.read_bytes()))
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
