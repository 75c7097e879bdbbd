"""What `save_checkpoint` writes, and what is left when it fails."""

import argparse
import dataclasses
import enum
import errno
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import pyhookext as hx
from pyhookext.files import replacing
from tests.checkpoints import making
from tests.checkpoints.making import assert_same, net, small, tied, trained
from tests.support import python

STORED = Path(__file__).parent / "stored"
both_formats = pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])


def plain_load(path):
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, weights_only=True)


@both_formats
def test_opens_without_the_library(name, tmp_path):
    source = small()
    source.encoder[0].weight.data = source.encoder[0].weight.data.T.contiguous().T
    expected = making.copied(source)
    source.encoder = nn.DataParallel(source.encoder).cpu()
    addresses = [parameter.data_ptr() for parameter in source.parameters()]
    hx.save_checkpoint(torch.compile(source, backend="eager"), tmp_path / "new" / name)
    model = small()
    model.load_state_dict(plain_load(tmp_path / "new" / name))
    assert_same(model, expected)
    assert [parameter.data_ptr() for parameter in source.parameters()] == addresses
    metadata = hx.read_checkpoint(tmp_path / "new" / name).state_dict._metadata
    assert dict(metadata) == dict(model.state_dict()._metadata)


@dataclasses.dataclass
class Config:
    width: int = 4


def test_extras_become_plain_data(tmp_path):
    model = small()
    optimizer = trained(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    extras = {
        "args": argparse.Namespace(out=Path("a")),
        "config": Config(),
        "best": np.float64(0.5),
    }
    extras |= {"mode": enum.Enum("Mode", "A").A, "torch": torch.__version__, "nothing": b""}
    path = tmp_path / "a.pt"
    hx.save_checkpoint(model, path, optimizer=optimizer, scheduler=scheduler, **extras)
    found = plain_load(path)
    assert_same(found.pop("model"), model)
    assert_same(found["optimizer"]["state"], optimizer.state_dict()["state"])
    assert found.pop("optimizer")["param_groups"] == optimizer.state_dict()["param_groups"]
    assert found.pop("scheduler") == scheduler.state_dict()
    expected = {"args": {"out": "a"}, "config": {"width": 4}, "best": 0.5, "mode": 1}
    assert found == {**expected, "torch": str(torch.__version__), "nothing": b""}


def test_the_model_comes_before_extras_that_look_like_it(tmp_path):
    source, model = small(), small()
    hx.save_checkpoint(source, tmp_path / "a.pt", state_dict=small().state_dict(), ema=small())
    assert hx.load_checkpoint(model, tmp_path / "a.pt").candidates == ["state_dict", "ema"]
    assert_same(model, source)


@both_formats
def test_ties_are_stored_once_and_views_without_their_base(name, tmp_path):
    source = tied()
    source.register_buffer("row", torch.randn(1000, 100)[3])
    hx.save_checkpoint(source, tmp_path / name, epoch=3)
    assert (tmp_path / name).stat().st_size < 5000
    ckpt = hx.read_checkpoint(tmp_path / name)
    assert_same(ckpt.state_dict, source)
    assert ckpt.state_dict["out.weight"].data_ptr() == ckpt.state_dict["embed.weight"].data_ptr()
    assert ckpt.extras == {"epoch": 3}


@both_formats
def test_model_without_weights_or_with_empty_ones(name, tmp_path):
    for model in (nn.ReLU(), nn.Embedding(0, 3)):
        hx.save_checkpoint(model, tmp_path / name)
        assert hx.load_checkpoint(model, tmp_path / name).loaded == list(model.state_dict())


def test_extras_come_back_whatever_they_look_like(tmp_path):
    model = small()
    optimizer, other = trained(model), trained(model, lr=0.5)
    with hx.watch(model) as monitor:
        model(torch.randn(4, 3))
        monitor.step()
    extras = {"scores": {"val.f1": torch.rand(3), "n": 2}, "ema": small(), "other": other}
    hx.save_checkpoint(model, tmp_path / "a.pt", optimizer=optimizer, monitor=monitor, **extras)
    for source in (tmp_path / "a.pt", hx.read_checkpoint(tmp_path / "a.pt")):
        found = hx.load_checkpoint(model, source, optimizer=optimizer).extras
        assert optimizer.param_groups[0]["lr"] == 0.01
        assert list(found) == ["monitor", *extras]
        assert_same(found["scores"], extras["scores"])
        assert_same(found["ema"], extras["ema"])
        assert_same(found["other"]["state"], other.state_dict()["state"])
        with hx.watch(model) as resumed:
            resumed.load_state_dict(found["monitor"])
        assert resumed["head"].mean == monitor["head"].mean


@both_formats
def test_what_could_not_be_read_is_not_saved(name, tmp_path, monkeypatch):
    (tmp_path / name).write_text("old")
    with pytest.raises(hx.Error, match=r"Did not save.*characters in a key"):
        hx.save_checkpoint(net(**{"a" * 5000: small()}), tmp_path / name)
    monkeypatch.setattr("pyhookext.checkpoints.limits.TENSORS_IN_A_FILE", 8)
    with pytest.raises(hx.Error, match=r"Did not save.*at most 8 "):
        hx.save_checkpoint(small(), tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


class Configured(nn.Module):
    def get_extra_state(self):
        return Config()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_refusals_leave_the_old_file(tmp_path):
    model, cycle = small(), []
    cycle.append(cycle)
    for name, saving, extras, message in (
        ("a.pt", model, {"log": [print]}, "'log.0'.*builtin_function"),
        ("a.pt", model, {"cycle": cycle}, "holds itself"),
        ("a.pt", model, {"x": {Path("a"): 1, "a": 2}}, "not distinct"),
        ("a.pt", model, {"x": {frozenset([1])}}, "not distinct"),
        ("a.pt", model, {"x": torch.nested.nested_tensor([torch.ones(1)])}, "nested"),
        ("a.pt", Configured(), {}, "'_extra_state'.*Config"),
        ("a.safetensors", nn.Linear(1, 1, dtype=torch.cdouble), {}, "cannot hold.*complex128"),
        ("a.pt", small().to("meta"), {}, "meta device"),
        ("a.pt", model.state_dict(), {}, "Module"),
        ("a.safetensors", model, {"optimizer": trained(model)}, r"'optimizer'.*\.pt"),
    ):
        (tmp_path / name).write_text("old")
        with pytest.raises(hx.Error, match=message):
            hx.save_checkpoint(saving, tmp_path / name, **extras)
        assert (tmp_path / name).read_text() == "old"
    with pytest.raises(hx.Error, match="not a regular file"):
        hx.save_checkpoint(model, tmp_path)


@both_formats
def test_full_disk(name, tmp_path):
    (tmp_path / name).write_text("old")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limit[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)) as caught:
            hx.save_checkpoint(nn.Linear(1000, 1000), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert isinstance(caught.value, hx.Error)
    assert caught.value.errno == errno.EFBIG
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_killed_while_writing(tmp_path):
    (tmp_path / "a.pt").write_text("old")
    program = """if True:
        import resource, signal, torch, pyhookext as hx
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        hx.save_checkpoint(torch.nn.Linear(1000, 1000), "a.pt")
    """
    python("-c", program, cwd=tmp_path, status=-signal.SIGXFSZ)
    assert (tmp_path / "a.pt").read_text() == "old"
    assert len(list(tmp_path.iterdir())) > 1
    hx.save_checkpoint(small(), tmp_path / "b.pt")
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt"]


def test_a_write_in_progress_is_no_leftover(tmp_path):
    with replacing(tmp_path / "a.pt") as temporary:
        temporary.write_text("slow")
        hx.save_checkpoint(small(), tmp_path / "a.pt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_leftovers_of_another_machine_go_once_they_are_old(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.node", lambda: "here")
    old, recent = (making.put(tmp_path, b"", f".a.pt.00000000000{i}.tmp") for i in range(2))
    os.utime(old, (0, 0))
    hx.save_checkpoint(small(), tmp_path / "a.pt")
    assert sorted(tmp_path.iterdir()) == [recent, tmp_path / "a.pt"]


@both_formats
def test_a_read_only_file_is_refused(name, tmp_path):
    making.put(tmp_path, b"old", name).chmod(0o444)
    with pytest.raises(hx.Error, match="read-only") as caught:
        hx.save_checkpoint(small(), tmp_path / name)
    assert caught.value.errno == errno.EACCES
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@both_formats
def test_modes_and_links(name, tmp_path):
    umask = os.umask(0o027)
    try:
        hx.save_checkpoint(small(), tmp_path / name)
    finally:
        os.umask(umask)
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o640
    (tmp_path / name).chmod(0o604)
    link, model = tmp_path / f"link-{name}", small()
    link.symlink_to(name)
    hx.save_checkpoint(model, link)
    assert link.is_symlink()
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o604
    assert_same(plain_load(tmp_path / name), model)


def test_replacing_cleans_up_after_an_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / ("a" * 255)):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def stored_model():
    """A tie, and a real child that looks like a wrapper."""
    return net(module=tied())


@pytest.mark.parametrize("name", ["version1.pt", "version1.safetensors"])
def test_stored_files(name):
    weight = torch.arange(15.0).view(5, 3)
    ckpt = hx.read_checkpoint(STORED / name)
    assert_same(ckpt.state_dict, {"module.embed.weight": weight, "module.out.weight": weight})
    assert ckpt.extras["epoch"] == 3
    model = stored_model()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5) if name.endswith("pt") else None
    hx.load_checkpoint(model, STORED / name, optimizer=optimizer)
    assert torch.equal(model.module.out.weight, weight)
    if optimizer:
        assert torch.equal(optimizer.state[model.module.out.weight]["momentum_buffer"], -weight)


@both_formats
def test_a_later_version_is_refused(name, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        for home in ("saving", "formats.destination"):
            later.setattr(f"pyhookext.checkpoints.{home}.VERSION", 2)
        hx.save_checkpoint(small(), tmp_path / name)
    with pytest.raises(hx.Error, match=r"found version 2.*Upgrade"):
        hx.read_checkpoint(tmp_path / name)
