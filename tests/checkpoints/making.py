"""Models, and files of every kind, made without the library's help."""

import contextlib
import copy
import io
import itertools
import json
import pickle
import struct
import sys
import tarfile
import types
import warnings
import zipfile
from collections import OrderedDict
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import pyhookext as hx


def net(**children):
    return nn.Sequential(OrderedDict(children))


def small():
    """Every weight and buffer differs from one call to the next."""
    model = net(encoder=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), head=nn.Linear(4, 2))
    return scrambled(model)


def scrambled(model):
    for tensor in model.state_dict().values():
        tensor.uniform_(0.5, 1.5) if tensor.is_floating_point() else tensor.random_(1, 10**6)
    return model


def tied():
    model = net(embed=nn.Embedding(5, 3), out=nn.Linear(3, 5, bias=False))
    model.out.weight = model.embed.weight
    return model


def trained(model, kind=torch.optim.Adam, steps=2, **options):
    optimizer = kind(model.parameters(), **{"lr": 0.01, **options})
    for _ in range(steps):
        step(model, optimizer)
    return optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    sum(parameter.sin().sum() for parameter in model.parameters()).backward()
    optimizer.step()


def copied(model):
    return copy.deepcopy(model.state_dict())


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same(found, expected):
    """Bit for bit."""
    found, expected = (x.state_dict() if isinstance(x, nn.Module) else x for x in (found, expected))
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, equal_nan=True)


def assert_refused(model, source, message, **options):
    """Returns the error's text."""
    optimizer = options.setdefault("optimizer", None)
    before = copied(model), copy.deepcopy(optimizer and optimizer.state_dict())
    with pytest.raises(hx.Error, match=message) as caught:
        hx.load_checkpoint(model, source, **options)
    assert_same(model, before[0])
    if optimizer:
        assert_same(optimizer.state_dict()["state"], before[1]["state"])
        assert optimizer.state_dict()["param_groups"] == before[1]["param_groups"]
    return str(caught.value)


def saved(obj, **options):
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't retrieve source code")
        torch.save(obj, buffer, **options)
    return buffer.getvalue()


def legacy(obj, **options):
    return saved(obj, _use_new_zipfile_serialization=False, **options)


def saved_on(tags, obj, save=saved):
    """As if the storages had been on these devices, in turn."""
    turns = itertools.cycle([tags] if isinstance(tags, str) else tags)
    with mock.patch("torch.serialization.location_tag", side_effect=turns):
        return save(obj)


def rezipped(data, compression=zipfile.ZIP_STORED, **records):
    """The archive written again by another tool, with some records replaced or added."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        folder = old.namelist()[0].partition("/")[0]
        contents = {name: old.read(name) for name in old.namelist()}
        for name, content in {**contents, **prefixed(f"{folder}/", records)}.items():
            new.writestr(name, content)
    return buffer.getvalue()


def zip_of_pickle(data):
    return rezipped(saved(torch.zeros(4)), **{"data.pkl": data})


def scripted(model):
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.script(model), buffer)
    return buffer.getvalue()


def tar_of(**members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def old_tar(obj):
    """What torch wrote before 0.1.10."""
    tensors = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                tensors.append(value.detach().contiguous())
                return str(len(tensors) - 1)

    main = io.BytesIO()
    Pickler(main, 2).dump(obj)
    storages = layouts = pickle.dumps(len(tensors), 2)
    for key, tensor in enumerate(tensors):
        kind = torch.FloatStorage if tensor.is_floating_point() else torch.LongStorage
        storages += pickle.dumps((1000 + key, "cpu", kind), 2)
        storages += struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()
        layouts += pickle.dumps((key, 1000 + key, None), 2)
        numbers = (tensor.dim(), *tensor.shape, *tensor.stride(), 0)
        layouts += struct.pack(f"<{len(numbers)}q", *numbers)
    return tar_of(pickle=main.getvalue(), tensors=layouts, storages=storages + pickle.dumps([], 2))


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's `str`."""

    def save_string(self, value):
        data = value.encode("latin1") if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    dispatch = {**pickle._Pickler.dispatch, str: save_string, bytes: save_string}  # noqa: RUF012


def python2(obj):
    module = types.ModuleType("python2")
    module.Pickler, module.dump = Python2Pickler, pickle.dump
    return legacy(obj, pickle_module=module)


# Each takes any object.
PICKLED = {
    "zip": saved,
    "zip, protocol 4": lambda obj: saved(obj, pickle_protocol=4),
    "zip, protocol 5": lambda obj: saved(obj, pickle_protocol=5),
    "zip, deflated": lambda obj: rezipped(saved(obj), zipfile.ZIP_DEFLATED),
    "zip, bzip2": lambda obj: rezipped(saved(obj), zipfile.ZIP_BZIP2),
    "legacy": legacy,
    "legacy, protocol 1": lambda obj: legacy(obj, pickle_protocol=1),
    "legacy, protocol 4": lambda obj: legacy(obj, pickle_protocol=4),
    "python 2": python2,
    "tar": old_tar,
    "pickle": pickle.dumps,
}
# Each takes a state dict.
CONTAINERS = {**PICKLED, "safetensors": lambda state: safetensors.torch.save(dict(state))}


def put(folder, data, name="file"):
    (folder / name).write_bytes(data)
    return folder / name


def sharded(folder, state, kind="safetensors"):
    stem, save = ("model", CONTAINERS[kind]) if kind == "safetensors" else ("pytorch_model", saved)
    homes = {key: f"{stem}-0000{i % 2 + 1}-of-00002.{kind}" for i, key in enumerate(state)}
    for name in set(homes.values()):
        put(folder, save({key: state[key] for key in state if homes[key] == name}), name)
    return put(folder, json.dumps({"weight_map": homes}).encode(), f"{stem}.{kind}.index.json")


def distributed(folder, state, **options):
    from torch.distributed import checkpoint

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checkpoint.save(state, checkpoint_id=folder, no_dist=True, **options)
    return folder


@contextlib.contextmanager
def doomed_class(base=object, name="Gone", **members):
    """A class that pickles, from a module that is gone after the block."""
    module = sys.modules["lost_project"] = types.ModuleType("lost_project")
    setattr(module, name, type(name, (base,), {"__module__": "lost_project", **members}))
    try:
        yield getattr(module, name)
    finally:
        del sys.modules["lost_project"]
