"""Each kind of file, made here."""

import argparse
import collections
import gzip
import io
import json
import os
import pathlib
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.checkpoints.placeholders import Placeholder
from tests.checkpoints import making
from tests.checkpoints.making import CONTAINERS, PICKLED, assert_same, put, saved, small
from tests.support import python

every_container = pytest.mark.parametrize("save", CONTAINERS.values(), ids=list(CONTAINERS))
every_pickle = pytest.mark.parametrize("save", PICKLED.values(), ids=list(PICKLED))


def read(data, **options):
    return hx.read_checkpoint(io.BytesIO(data), **options)


@every_container
@pytest.mark.parametrize("name", ["weights", "weights.PTH", "weights.tar", "weights.safetensors"])
def test_known_by_content(save, name, tmp_path):
    source, model = small(), small()
    path = put(tmp_path, save(nn.DataParallel(source).cpu().state_dict()), name)
    assert_same(hx.read_checkpoint(path).state_dict, source)
    hx.load_checkpoint(model, str(path))
    assert_same(model, source)


@every_container
def test_file_objects(save, tmp_path):
    source = small()
    data = save(source.state_dict())
    assert_same(read(data).state_dict, source)
    with put(tmp_path, b"header" + data).open("rb") as file:
        file.seek(6)
        assert_same(hx.read_checkpoint(file).state_dict, source)
        with pytest.raises(hx.Error, match=r"seek\(0\)"):
            hx.read_checkpoint(file)


@every_container
def test_what_was_read_outlives_the_file(save, tmp_path):
    source = small()
    path = put(tmp_path, save(source.state_dict()))
    state = hx.read_checkpoint(path).state_dict
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(state, source)


@every_container
def test_mapped_tensors_never_write_to_the_file(save, tmp_path):
    data = save(small().state_dict())
    path = put(tmp_path, data)
    for tensor in hx.read_checkpoint(path, mmap=True).state_dict.values():
        assert tensor.data_ptr() % tensor.element_size() == 0
        tensor.zero_()
    assert path.read_bytes() == data


def test_the_tar_that_these_tests_write_is_the_one_that_torch_reads(tmp_path):
    state = small().state_dict()
    assert_same(torch.load(put(tmp_path, making.old_tar(state)), weights_only=False), state)


@pytest.mark.parametrize("save", [saved, making.legacy])
def test_dtypes_and_layouts(save):
    base = torch.randn(4, 6)
    dtypes = [torch.half, torch.bfloat16, torch.double, torch.cfloat, torch.bool, torch.int8]
    dtypes += [torch.uint8, torch.int16, torch.int32, torch.uint16, torch.float8_e4m3fn]
    state = {str(dtype): base.abs().to(dtype) for dtype in dtypes}
    state |= {"base": base, "turned": base.T, "part": base[1:, ::2], "one": base[0, 0]}
    state |= {"none": torch.empty(0, 3), "spread": torch.ones(1).expand(5)}
    state |= {"conj": torch.randn(3, dtype=torch.cfloat).conj(), "parameter": nn.Parameter(base)}
    state |= {"coo": base.relu().to_sparse(), "csr": base.relu().to_sparse_csr()}
    state["noted"] = torch.ones(2)
    state["noted"].note = "a tensor with attributes"
    found = read(save(state)).state_dict
    assert_same(found, state)
    assert found["turned"].data_ptr() == found["base"].data_ptr()
    shapes = {key: value.shape for key, value in state.items()}
    assert {
        k: v.shape for k, v in read(save(state), map_location="meta").state_dict.items()
    } == shapes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_quantized_model(config, tmp_path):
    from torch.ao import quantization

    spec = {nn.Linear: getattr(quantization, config)}
    source, model = (quantization.quantize_dynamic(small().eval(), spec) for _ in range(2))
    hx.load_checkpoint(model, io.BytesIO(saved(nn.DataParallel(source).cpu().state_dict())))
    x = torch.randn(5, 3)
    assert torch.equal(model(x), source(x))
    hx.save_checkpoint(model, tmp_path / "again.pt")
    model.load_state_dict(torch.load(tmp_path / "again.pt", weights_only=True))
    assert torch.equal(model(x), source(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.quint2x4])
def test_tensors_of_less_than_a_byte(dtype, tmp_path):
    data = torch.rand(3, 5) * 3
    packed = torch.quantize_per_channel(data, torch.ones(3), torch.zeros(3), 0, dtype)
    hx.save_checkpoint(small(), tmp_path / "a.pt", table=packed)
    for path in (tmp_path / "a.pt", io.BytesIO(saved({"model": small(), "table": packed}))):
        found = hx.load_checkpoint(small(), path).extras["table"]
        assert torch.equal(found.dequantize(), packed.dequantize())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_safetensors_under_a_name_that_is_not_utf_8(tmp_path):
    source, path = small(), tmp_path / os.fsdecode(b"caf\xe9") / "a.safetensors"
    source.register_buffer("none", torch.empty(0, 2))
    hx.save_checkpoint(source, path)
    assert_same(hx.read_checkpoint(path).state_dict, source)


def test_zip_of_torch_1_4():
    weight = torch.randn(3)
    data = saved({"w": weight})
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    # Its TorchScript also had a sixth item in a storage's id.
    assert pickled.count(b"K\x03tq") == 1
    data = making.rezipped(data, **{"data.pkl": pickled.replace(b"K\x03tq", b"K\x03Ntq")})
    data = data.replace(b"archive/data/0", b"archive/DATA/0")
    data = making.rezipped(data, **{"tensors/0": weight.numpy().tobytes()})
    assert_same(read(data).state_dict, {"w": weight})


def test_big_endian():
    weight = torch.randn(3)
    swapped = {"byteorder": b"big", "data/0": weight.numpy().astype(">f4").tobytes()}
    assert_same(read(making.rezipped(saved({"w": weight}), **swapped)).state_dict, {"w": weight})


def numpy_values():
    grid = np.arange(6, dtype=np.float32).reshape(2, 3) + 0.1
    return {
        "best": np.float64(-0.87),
        "count": np.int32(-7),
        "done": np.bool_(True),
        "name": np.str_("é"),
        "grid": grid,
        "fortran": np.asfortranarray(grid),
        "big": grid.astype(">f4"),
        "objects": np.array([{"a": 1}, "b"], dtype=object),
        "by_class": {np.int64(3): 0.5},
    }


@every_pickle
def test_numpy_values_become_plain_data(save):
    extras = read(save({"model": small().state_dict(), **numpy_values()})).extras
    for name in ("grid", "fortran", "big"):
        assert extras.pop(name).tolist() == numpy_values()["grid"].tolist()
    expected = {"best": -0.87, "count": -7, "done": True, "name": "é"}
    assert extras == {**expected, "objects": [{"a": 1}, "b"], "by_class": {3: 0.5}}


def test_numpy_arrays_as_weights():
    source, model = small(), small()
    arrays = {key: value.numpy() for key, value in source.state_dict().items()}
    hx.load_checkpoint(model, io.BytesIO(pickle.dumps({"model": arrays, "__author__": "someone"})))
    assert_same(model, source)


@pytest.mark.slow
def test_without_numpy_and_with_weights_only_forced(tmp_path):
    source = small()
    put(tmp_path, making.python2({"model": source, **numpy_values()}), "old.pth")
    program = """if True:
        import sys
        sys.modules["numpy"] = None
        import pyhookext as hx
        sys.modules["packaging"] = sys.modules["safetensors.torch"] = None
        from pyhookext.cli import main
        ckpt = hx.read_checkpoint("old.pth")
        assert ckpt.extras["best"] == -0.87 and ckpt.extras["grid"].shape == (2, 3)
        assert main(["convert", "old.pth", "a.safetensors"]) == 0
        assert main(["convert", "a.safetensors", "b.pt"]) == 0
        assert len(hx.read_checkpoint(open("a.safetensors", "rb")).state_dict) == 9
    """
    python("-c", program, cwd=tmp_path, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")
    assert_same(torch.load(tmp_path / "b.pt", weights_only=True), source)


@every_pickle
def test_objects_beside_the_weights(save):
    source = small()
    plain = {"tags": {"a"}, "pair": (1, 2j), "counts": collections.Counter([1, 1])}
    plain |= {"device": torch.device("cuda", 1), "dtype": torch.half, "size": torch.Size([2])}
    with making.doomed_class(dict) as AttributeDict:
        data = save(
            {
                "state_dict": source.state_dict(),
                "args": argparse.Namespace(lr=0.1, out=pathlib.PurePosixPath("runs/a")),
                "hyper_parameters": AttributeDict(width=4),
                "callbacks": {AttributeDict: {"best_k_models": {"a.ckpt": torch.tensor(0.5)}}},
                "activation": torch.nn.functional.relu,
                **plain,
            }
        )
    ckpt = read(data)
    assert_same(ckpt.state_dict, source)
    assert (ckpt.key, ckpt.candidates) == ("state_dict", [])
    assert (ckpt.extras["args"].lr, ckpt.extras["args"].out) == (0.1, "runs/a")
    assert ckpt.extras["hyper_parameters"] == {"width": 4}
    assert isinstance(ckpt.extras["activation"], Placeholder)
    assert not callable(ckpt.extras["activation"])
    assert {name: ckpt.extras[name] for name in plain} == plain
    assert "state_dict" not in ckpt.extras


@every_pickle
def test_whole_model_whose_class_is_gone(save):
    with making.doomed_class(nn.Module) as Gone:
        source = Gone()
        source.body, source.block = small(), making.net(module=nn.Linear(2, 2, bias=False))
        source.again = source.block
        source.register_buffer("kept", torch.randn(2))
        source.register_buffer("cache", torch.randn(2), persistent=False)
        data = save({"epoch": 3, "model": nn.DataParallel(source).cpu()})
    ckpt = read(data)
    assert list(ckpt.state_dict) == list(source.state_dict())
    assert_same(ckpt.state_dict, source)
    assert (ckpt.key, ckpt.extras) == ("model", {"epoch": 3})
    assert "lost_project" not in sys.modules


def test_whole_compiled_model():
    source = small()
    assert_same(read(saved(torch.compile(source, backend="eager"))).state_dict, source)


def test_whole_hooked_model():
    source = small()
    with hx.watch(source):
        data = saved(source)
    assert_same(read(data).state_dict, source)


@pytest.mark.parametrize("since", ["0.1", "0.2"])
def test_parameters_of_torch_before_0_4(since):
    weight = torch.randn(2, 2)

    class Old:
        def __reduce__(self):
            if since == "0.1":
                return nn.Parameter, (), (weight, None, None, True, False)
            return nn.Parameter, (weight,), (True, False, None)

    layer = nn.Linear(2, 2, bias=False)
    layer._parameters["weight"] = Old()
    del layer._non_persistent_buffers_set
    assert_same(read(making.python2(layer)).state_dict, {"weight": weight})


class WithConstants(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.rnn, self.window = small(), nn.LSTM(2, 2), torch.randn(2)
        self.register_buffer("cache", torch.randn(2), persistent=False)

    def forward(self, x):
        return self.rnn(self.body(x))[0] * self.window + self.cache


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(tmp_path):
    source = WithConstants()
    path = put(tmp_path, making.scripted(source))
    everything = {**source.state_dict(), "window": source.window, "cache": source.cache}
    assert_same(hx.read_checkpoint(path).state_dict, everything)
    for model in (WithConstants(), torch.jit.script(WithConstants())):
        assert not hx.load_checkpoint(model, path).unexpected
        assert_same(model.state_dict(), {k: everything[k] for k in model.state_dict()})


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
def test_shards(kind, tmp_path):
    source = small()
    index = making.sharded(tmp_path, source.state_dict(), kind)
    put(tmp_path, saved(argparse.Namespace()), "training_args.bin")
    for path in (index, tmp_path):
        assert_same(hx.read_checkpoint(path).state_dict, source)

    second = next(tmp_path.glob("*-00002-of-*"))
    second.write_bytes(next(tmp_path.glob("*-00001-of-*")).read_bytes())
    with pytest.raises(hx.Error, match=f"{second.name}', which does not hold it"):
        hx.read_checkpoint(tmp_path)

    second.unlink()
    model = small()
    before = making.copied(model)
    with pytest.raises(FileNotFoundError, match=second.name) as caught:
        hx.load_checkpoint(model, tmp_path, strict=False)
    assert isinstance(caught.value, hx.Error)
    assert_same(model, before)

    index.unlink()
    with pytest.raises(hx.Error, match="without their index"):
        hx.read_checkpoint(tmp_path)


def test_index_saved_on_windows(tmp_path):
    source = small()
    index = making.sharded(tmp_path, source.state_dict())
    text = json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n")
    index.write_bytes(text.encode("utf-8-sig"))
    assert_same(hx.read_checkpoint(index).state_dict, source)


def test_shards_that_are_links_as_in_the_hub_cache(tmp_path):
    source, snapshot = small(), tmp_path / "snapshot"
    making.sharded(tmp_path, source.state_dict())
    files = list(tmp_path.iterdir())
    snapshot.mkdir()
    for file in files:
        (snapshot / file.name).symlink_to(f"../{file.name}")
    assert_same(hx.read_checkpoint(snapshot).state_dict, source)


def test_distributed_folder(tmp_path):
    source, model = small(), small()
    optimizer, restored = making.trained(source), making.trained(model)
    state = {"model": source.state_dict(), "optim": optimizer.state_dict(), "epoch": 4}
    making.distributed(tmp_path, state)
    assert hx.load_checkpoint(model, tmp_path, optimizer=restored).extras == {"epoch": 4}
    assert_same(model, source)
    assert_same(restored.state_dict()["state"], optimizer.state_dict()["state"])

    shard = next(tmp_path.glob("*.distcp"))
    with pytest.raises(hx.Error, match="Pass its folder"):
        hx.read_checkpoint(shard)
    shard.unlink()
    with pytest.raises(hx.Error, match=shard.name):
        hx.read_checkpoint(tmp_path)


def test_other_folders(tmp_path):
    with pytest.raises(hx.Error, match="empty"):
        hx.read_checkpoint(tmp_path)
    source = small()
    put(tmp_path, saved(source.state_dict()), "best.pt")
    put(tmp_path, b"notes", "README.md")
    assert_same(hx.read_checkpoint(tmp_path).state_dict, source)
    put(tmp_path, saved(source.state_dict()), "last.pt")
    with pytest.raises(hx.Error, match=r"several: 'best.pt', 'last.pt'"):
        hx.read_checkpoint(tmp_path)


def zip_of(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, b"data")
    return buffer.getvalue()


NOT_CHECKPOINTS = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "web page.*direct link": b"\xef\xbb\xbf\n\n<!DOCTYPE html><html><body>Quota exceeded",
    "empty file.*again": b"",
    "gzip.*Unpack": gzip.compress(b"weights"),
    "zip archive of 'best.pt'.*unpack": zip_of("best.pt"),
    "tar archive of 'weights'.*unpack": making.tar_of(weights=b"data"),
    "TorchScript from before": zip_of("net/model.json"),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(20),
    "GGUF": b"GGUF\x03\0\0\0",
    "Entry not found": b"Entry not found",
    "JSON with 'architectures'": b'{"architectures": []}',
    "starts with zeros": bytes(1000),
    "kept outside it": zipfile.ZipFile(io.BytesIO(saved(small()))).read("archive/data.pkl"),
    "found Tensor": saved(torch.ones(2)),
    "no tensors under the keys 'epoch'": saved({"epoch": 1}),
    "only an optimizer": saved(making.trained(small()).state_dict()),
}


@pytest.mark.parametrize("message", NOT_CHECKPOINTS)
def test_says_what_it_is_instead(message, tmp_path):
    with pytest.raises(ValueError, match=f"model.pt.*{message}") as caught:
        hx.read_checkpoint(put(tmp_path, NOT_CHECKPOINTS[message], "model.pt"))
    assert isinstance(caught.value, hx.Error)


@every_container
@pytest.mark.parametrize("location", ["cpu", "meta"])
def test_cut_off(save, location, tmp_path):
    data = save(nn.Linear(100, 100).state_dict())
    with pytest.raises(hx.Error, match=r"cut off.*again"):
        hx.read_checkpoint(put(tmp_path, data[: len(data) // 2]), map_location=location)


def test_no_such_file_or_source(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt") as caught:
        hx.read_checkpoint(tmp_path / "absent.pt")
    assert isinstance(caught.value, hx.Error)
    for source in (b"bytes", small(), io.StringIO(), None):
        with pytest.raises(TypeError, match="opened with 'rb'"):
            hx.load_checkpoint(small(), source)


def test_pipe():
    source = small()
    reader, writer = os.pipe()
    os.write(writer, saved(source.state_dict()))
    os.close(writer)
    assert_same(hx.read_checkpoint(f"/dev/fd/{reader}").state_dict, source)
    os.close(reader)


@pytest.mark.parametrize("save", [saved, making.legacy])
def test_map_location(save):
    state = {"a": torch.randn(2), "b": torch.randn(2)}
    data = making.saved_on(["cuda:1", "cuda:77"], state, save)

    def devices(map_location):
        return [str(t.device) for t in read(data, map_location=map_location).state_dict.values()]

    assert_same(read(data).state_dict, state)
    assert read(data).devices == read(data, map_location="meta").devices == ["cuda:1", "cuda:77"]
    assert devices(torch.device("cpu")) == devices({"cuda": "cpu"}) == ["cpu", "cpu"]
    assert devices({"cuda": "cpu", torch.device("cuda:1"): "meta"}) == ["meta", "cpu"]
    assert devices(lambda storage, tag: storage) == ["cpu", "cpu"]
    for unmapped in (None, {"cuda:1": "cpu"}, lambda storage, tag: None, "cuda:77"):
        with pytest.raises(hx.Error, match=r"found 'cuda:\d+'.*one of: cpu"):
            devices(unmapped)
    with pytest.raises(TypeError, match="map_location"):
        devices(1.5)


def test_tags_pick_the_gpu_that_map_location_names(monkeypatch):
    asked = []

    def resolve(device):
        asked.append(device)
        return torch.device("cpu")

    monkeypatch.setattr("pyhookext.checkpoints.formats.destination.resolve_device", resolve)
    state = {name: torch.ones(1) for name in "abc"}
    data = making.saved_on(["cuda:1", "cuda:10", "cpu"], state)
    read(data, map_location={"cuda:1": "cuda:0", "cpu": "cuda:2"})
    assert asked == ["cuda:0", "cuda:10", "cuda:2"]
