"""No code runs, damage gives an error, and limits hold."""

import contextlib
import io
import json
import pickle
import random
import struct
import sys
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.checkpoints import limits
from tests.checkpoints import making
from tests.checkpoints.making import CONTAINERS, PICKLED, assert_same, put, saved, small


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def marker_makers(path):
    create = Call(open, str(path), "w")
    return [
        create,
        Call(exec, f"open({str(path)!r}, 'w').close()"),
        Call(torch.storage._load_from_bytes, making.legacy(create)),
        Call(pickle.loads, pickle.dumps(create)),
        Call(torch._tensor._rebuild_from_type_v2, open, torch.Tensor, (str(path), "w"), {}),
        np.array([create], dtype=object),
    ]


def test_plain_pickle_would_make_each_marker(tmp_path):
    for maker in marker_makers(tmp_path / "marker"):
        with contextlib.suppress(AttributeError):
            pickle.loads(pickle.dumps(maker))
        (tmp_path / "marker").unlink()


@pytest.mark.parametrize("save", PICKLED.values(), ids=list(PICKLED))
def test_no_code_runs(save, tmp_path):
    source, model = small(), small()
    data = save({"model": source.state_dict(), "extras": marker_makers(tmp_path / "marker")})
    hx.load_checkpoint(model, io.BytesIO(data))
    assert_same(model, source)
    assert not (tmp_path / "marker").exists()


def test_no_code_runs_from_folders_or_torchscript(tmp_path):
    makers, state = marker_makers(tmp_path / "marker"), dict(small().state_dict())
    (tmp_path / "shards").mkdir()
    making.sharded(tmp_path / "shards", {**state, "extra": makers}, "bin")
    folder = making.distributed(tmp_path / "distributed", {**state, "extra": tuple(makers)})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = makers
    put(folder, pickle.dumps(metadata), ".metadata")
    script = making.rezipped(making.scripted(small()), **{"constants.pkl": pickle.dumps(makers)})
    for path in (tmp_path / "shards", folder, put(tmp_path, script)):
        assert list(hx.read_checkpoint(path).state_dict) == list(state)
    with pytest.raises(hx.Error):
        hx.read_checkpoint(
            io.BytesIO(making.rezipped(script, **{"data.pkl": pickle.dumps(makers)}))
        )
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("name", [b"cnamed_module\nf\n)R", b"(inamed_module\nf\n"])
def test_nothing_is_imported(name, tmp_path, monkeypatch):
    (tmp_path / "named_module.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hx.Error, match=r"found named_module\.f"):
        hx.read_checkpoint(io.BytesIO(making.zip_of_pickle(b"\x80\x02" + name + b".")))
    assert "named_module" not in sys.modules


def damaged(data, rng):
    if rng.random() < 0.25:
        return data[: rng.randrange(len(data))]
    result = bytearray(data)
    # Padding is most of a tar, and harmless.
    places = [i for i in range(len(data)) if any(data[max(0, i - 8) : i + 1])]
    for place in rng.sample(places, rng.choice([1, 1, 2, 5])):
        result[place] = rng.choice([result[place] ^ (1 << rng.randrange(8)), rng.randrange(256)])
    return bytes(result)


def rich_file(save):
    model = small()
    state = {"model": model.state_dict(), "optimizer": making.trained(model).state_dict()}
    return save({**state, "best": np.float32(1), "history": np.arange(3)})


SAMPLES = {
    **{name: lambda save=save: rich_file(save) for name, save in PICKLED.items()},
    "safetensors": lambda: CONTAINERS["safetensors"](small().state_dict()),
    "whole model": lambda: making.legacy(small()),
    "torchscript": lambda: making.scripted(small()),
}


def opens_or_refuses(path, with_optimizer=False):
    """Whether it opened. A refused load must have changed nothing."""
    model = small()
    before, optimizer = making.copied(model), torch.optim.Adam(model.parameters())
    try:
        repr(hx.read_checkpoint(path))
        str(hx.load_checkpoint(model, path, optimizer=optimizer if with_optimizer else None))
    except hx.Error:
        assert_same(model, before)
        return False
    return True


@pytest.mark.parametrize("kind", SAMPLES)
def test_damage_gives_a_result_or_our_error(kind, tmp_path):
    data, rng = SAMPLES[kind](), random.Random(0)
    assert opens_or_refuses(put(tmp_path, data), kind in PICKLED)
    paths = (put(tmp_path, damaged(data, rng)) for _ in range(60))
    assert not all([opens_or_refuses(path, kind in PICKLED) for path in paths])  # noqa: C419


@pytest.mark.parametrize("make", [making.sharded, making.distributed])
def test_damage_in_a_folder(make, tmp_path):
    make(tmp_path, small().state_dict())
    rng, outcomes = random.Random(0), []
    for file in sorted(tmp_path.iterdir()):
        data = file.read_bytes()
        for _ in range(25):
            file.write_bytes(damaged(data, rng))
            outcomes.append(opens_or_refuses(tmp_path))
        file.write_bytes(data)
    assert not all(outcomes)


def view(shape, strides, offset=0):
    storage = torch.zeros(4)._typed_storage()
    return {"w": Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})}


def deep(opcodes):
    return making.zip_of_pickle(b"\x80\x02" + opcodes + b".")


def doubling_modules():
    module = nn.Linear(1, 1)
    for _ in range(40):
        module = making.net(a=module, b=module)
    return saved(module)


def declaring(count, save):
    """A file whose one storage of 77 elements claims to have `count`."""
    data = save({"w": torch.zeros(77)})
    huge = b"\x8a\x08" + struct.pack("<q", count)
    if save is making.legacy:
        return data.replace(b"KMNt", huge + b"Nt")
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    return making.rezipped(data, **{"data.pkl": pickled.replace(b"KMt", huge + b"t", 1)})


def many_entries():
    record = b"PK\x06\x06" + struct.pack("<QHHIIQQQQ", 44, 45, 45, 0, 0, 10**7, 10**7, 0, 0)
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, 4, 1)
    return b"PK\x03\x04" + record + locator + b"PK\x05\x06" + bytes(18)


def unpacks_to_too_much():
    data = bytearray(making.rezipped(saved({"w": torch.zeros(4)}), zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 2**32 - 2)
    return bytes(data)


PAST_A_LIMIT = {
    "storage in a zip": lambda: declaring(2**40, saved),
    "storage in a legacy file": lambda: declaring(2**40, making.legacy),
    "stride of zero": lambda: saved(view((2**20, 2**20), (0, 0))),
    "dimensions": lambda: saved(view((1,) * 100, (1,) * 100)),
    "nested lists": lambda: deep(b"]" * 5000 + b"a" * 4999),
    "nested tuples as a key": lambda: deep(b"})" + b"\x85" * 100_000 + b"Ns"),
    "doubling tuples as a key": lambda: deep(b"})" + b"2\x86" * 80 + b"Ns"),
    "doubling modules": doubling_modules,
    "long key": lambda: saved({"a." * 5000: torch.zeros(1)}),
    "entries": many_entries,
    "unpacked size": unpacks_to_too_much,
    "header": lambda: struct.pack("<Q", 2**39) + b"{}",
    "header past any size": lambda: struct.pack("<Q", 2**62) + b'{"w":{}}',
}


@pytest.mark.parametrize("kind", PAST_A_LIMIT)
def test_limits(kind, tmp_path):
    with pytest.raises(hx.Error, match="past a limit"):
        hx.read_checkpoint(put(tmp_path, PAST_A_LIMIT[kind]()))


@pytest.mark.parametrize("save", CONTAINERS.values(), ids=list(CONTAINERS))
def test_key_count(save, monkeypatch):
    data = save({f"w{i}": torch.zeros(1) for i in range(21)})
    monkeypatch.setattr(limits, "TENSORS_IN_A_FILE", 20)
    with pytest.raises(hx.Error, match="at most 20 "):
        hx.read_checkpoint(io.BytesIO(data))


def test_too_many_tensors_without_names(monkeypatch):
    data = making.legacy([torch.zeros(1) for _ in range(600)])
    monkeypatch.setattr(limits, "TENSORS_IN_A_FILE", 400)
    with pytest.raises(hx.Error, match="at most 400 tensors") as caught:
        hx.read_checkpoint(io.BytesIO(data))
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("save", [making.legacy, saved])
def test_too_many_tensors_are_noticed_before_they_are_built(save, monkeypatch):
    data = save({f"w{i}": view for i, view in enumerate(torch.zeros(4100))})
    monkeypatch.setattr(limits, "TENSORS_IN_A_FILE", 4100)
    assert len(hx.read_checkpoint(io.BytesIO(data)).state_dict) == 4100
    monkeypatch.setattr(limits, "TENSORS_IN_A_FILE", 4050)
    with pytest.raises(hx.Error, match="found 4,100"):
        hx.read_checkpoint(io.BytesIO(data))


@pytest.mark.parametrize(
    "opcodes",
    [b"\x8e" + struct.pack("<Q", 2**40), b"\x96" + struct.pack("<Q", 2**40), b"X\xff\xff\xff\x7f"],
)
def test_lengths_past_the_end_are_not_allocated(opcodes):
    with pytest.raises(hx.Error, match="ends too soon"):
        hx.read_checkpoint(io.BytesIO(deep(opcodes)))


@pytest.mark.parametrize("layout", [((5,), (1,)), ((2,), (4,)), ((2,), (1,), 3), ((2,), (-1,))])
def test_tensor_outside_its_storage(layout):
    with pytest.raises(hx.Error, match="damaged"):
        hx.read_checkpoint(io.BytesIO(saved(view(*layout))))


def test_cycles_and_shared_parts_are_walked_once():
    doubling, cycle, source = [], OrderedDict(), small()
    for _ in range(80):
        doubling = [doubling, doubling]
    cycle["self"] = cycle
    data = saved({"model": source.state_dict(), "doubling": doubling, "cycle": cycle})
    extras = hx.load_checkpoint(small(), io.BytesIO(data)).extras
    assert extras["cycle"]["self"] is extras["cycle"]
    assert extras["doubling"][0] is extras["doubling"][1]


@pytest.mark.parametrize("name", ["../outside", "sub/../../outside", "..\\outside", "{}/outside"])
def test_index_that_points_outside(name, tmp_path):
    put(tmp_path, saved({"w": torch.zeros(1)}), "outside")
    folder = making.distributed(tmp_path / "folder", {"w": torch.zeros(1)})
    index = json.dumps({"weight_map": {"w": name.format(tmp_path)}}).encode()
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for where in metadata.storage_data.values():
        where.relative_path = name.format(tmp_path)
    put(folder, pickle.dumps(metadata), ".metadata")
    for path in (put(folder, index, "model.safetensors.index.json"), folder):
        with pytest.raises(hx.Error, match="points outside"):
            hx.read_checkpoint(path)


@pytest.mark.parametrize(("size", "message"), [(2**40, "need"), (5, "do not add up")])
def test_distributed_tensor_larger_than_its_pieces(size, message, tmp_path):
    making.distributed(tmp_path, {"w": torch.zeros(4)})
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.state_dict_metadata["w"].size = torch.Size([size])
    put(tmp_path, pickle.dumps(metadata), ".metadata")
    with pytest.raises(hx.Error, match=message):
        hx.read_checkpoint(tmp_path)
