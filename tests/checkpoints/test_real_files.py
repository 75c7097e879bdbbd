"""Files that other people published, from the folder that PYHOOKEXT_CHECKPOINTS names."""

import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.cli import main

FOLDER = Path(os.environ.get("PYHOOKEXT_CHECKPOINTS", ""))
AVAILABLE = bool(os.environ.get("PYHOOKEXT_CHECKPOINTS"))
MANIFEST = json.loads((FOLDER / "manifest.json").read_text()) if AVAILABLE else []

pytestmark = [
    pytest.mark.skipif(not AVAILABLE, reason="PYHOOKEXT_CHECKPOINTS is not set"),
    pytest.mark.parametrize("entry", MANIFEST or [{"file": ""}], ids=lambda entry: entry["file"]),
]


def without_prefix(entry, state):
    return {key.removeprefix(entry["prefix"]): value for key, value in state.items()}


def assert_as_in_manifest(entry, state):
    keys = sorted(state)
    values = b"".join(state[key].contiguous().numpy().tobytes() for key in keys)
    assert hashlib.sha256("\n".join(keys).encode()).hexdigest() == entry["keys_sha256"]
    assert hashlib.sha256(values).hexdigest() == entry["values_sha256"]


def blank_model(state):
    model = nn.Module()
    for key, value in state.items():
        *path, name = key.split(".")
        module = model
        for segment in path:
            if segment not in module._modules:
                module.add_module(segment, nn.Module())
            module = module._modules[segment]
        module.register_buffer(name, torch.zeros_like(value))
    return model


def test_read(entry):
    ckpt = hx.read_checkpoint(FOLDER / entry["file"])
    assert (ckpt.format, ckpt.devices) == (entry["container"], entry["devices"])
    assert ckpt.key == ".".join(entry["weights_at"])
    assert not any(key.startswith("module.") for key in ckpt.state_dict)
    assert_as_in_manifest(entry, without_prefix(entry, ckpt.state_dict))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel], ids=["bare", "wrapped"])
def test_load(entry, wrap):
    path = FOLDER / entry["file"]
    model = blank_model(without_prefix(entry, hx.read_checkpoint(path).state_dict))
    assert len(hx.load_checkpoint(wrap(model), path).loaded) == entry["tensors"]
    assert_as_in_manifest(entry, model.cpu().state_dict())


def test_inspect_and_convert(entry, tmp_path, capsys):
    path = str(FOLDER / entry["file"])
    assert main(["inspect", "--json", path]) == 0
    facts = json.loads(capsys.readouterr().out)
    for name in ("tensors", "elements", "devices"):
        assert facts[name] == entry[name]
    assert main(["convert", path, str(tmp_path / "clean.pt")]) == 0
    clean = torch.load(tmp_path / "clean.pt", weights_only=True)
    assert_as_in_manifest(entry, without_prefix(entry, clean))
