"""DDP, both FSDPs and tensor parallelism, in two real processes."""

import shutil

import pytest
import torch

import pyhookext as hx
from tests.checkpoints.making import assert_same
from tests.checkpoints.on_ranks import WAYS, after, build, train
from tests.support import on_two_ranks

pytestmark = pytest.mark.slow
KINDS = [wrap.__name__ for wrap in WAYS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return on_two_ranks("tests.checkpoints.on_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "name",
    [
        "distributed",
        "uncoordinated",
        *(f"{k}.{end}" for k in KINDS for end in ("pt", "safetensors")),
    ],
)
def test_loads_in_one_process(folder, name):
    reference, model = after(2, build(0)), after(0, build(1))
    resuming = "safetensors" not in name
    hx.load_checkpoint(model[0], folder / name, optimizer=model[1] if resuming else None)
    if resuming:
        train(*reference)
        train(*model)
    torch.testing.assert_close(model[0].state_dict(), reference[0].state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_resumes_exactly(folder, kind):
    continued, resumed = (torch.load(folder / f"{kind}-{x}.pt") for x in ("continued", "resumed"))
    assert_same(resumed, continued)
    assert {type(tensor) for tensor in resumed.values()} == {torch.Tensor}
    from_plain = torch.load(folder / f"{kind}-from-plain.pt")
    torch.testing.assert_close(from_plain, after(3, build(0))[0].state_dict())


@pytest.mark.parametrize("name", ["alone.pt", "whole.pt", "rank0.pt", "rank1.pt"])
def test_ddp_ranks_need_not_save_together(folder, name):
    assert_same(hx.read_checkpoint(folder / name).state_dict, build(0))


def test_ranks_that_described_their_own_parts(folder, tmp_path):
    assert hx.read_checkpoint(folder / "uncoordinated").extras["by"] == 0
    shutil.copytree(folder / "uncoordinated", tmp_path / "copy")
    (tmp_path / "copy/__1.metadata").unlink()
    with pytest.raises(hx.Error, match="files of every rank"):
        hx.read_checkpoint(tmp_path / "copy")


def test_one_ranks_shards_are_named_as_such(folder):
    with pytest.raises(hx.Error, match="one rank's shards"):
        hx.read_checkpoint(folder / "shard0.pt")
