import io
import json
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from pyhookext.cli import main
from tests.checkpoints import making
from tests.checkpoints.making import CONTAINERS, assert_same, prefixed, put, saved, small
from tests.support import python


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs in the test's folder. Returns the output, or after a failure its one line."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(arguments) == status
        out, err = capsys.readouterr()
        assert (out, len(err.splitlines())) == ("", 1) if status else err == ""
        return out or err

    return run


@pytest.fixture
def models(tmp_path):
    plain, averaged = small(), small()
    state = {"optimizer": making.trained(plain).state_dict(), "epoch": 7, "loss": float("inf")}
    state |= {"model": prefixed("module.", plain.state_dict()), "ema": averaged.state_dict()}
    put(tmp_path, making.saved_on("cuda:1", state), "in.pth")
    return plain, averaged


def test_inspect(cli, models):
    text = cli("inspect", "in.pth")
    assert text.splitlines()[:4] == [
        "format     zip",
        "devices    cuda:1",
        "wrappers   module",
        "weights    model: 9 tensors, 43 elements, 176 B (float32, int64)",
    ]
    assert "candidates ema: 9 tensors" in text
    assert "epoch = 7" in text
    facts = json.loads(
        cli("inspect", "--json", "--key", "ema", "in.pth"), parse_constant=pytest.fail
    )
    assert (facts["key"], facts["wrappers"], facts["optimizers"]) == ("ema", [], ["optimizer"])
    assert facts["shapes"] == {k: list(v.shape) for k, v in models[0].state_dict().items()}


def touched_bytes():
    """What the process has read, and the most memory that it has held."""
    with open("/proc/self/io") as counters, open("/proc/self/status") as status:
        facts = dict(line.split()[:2] for line in (*counters, *status) if line.split()[1:])
    return int(facts["rchar:"]) + 1024 * int(facts["VmHWM:"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_inspect_reads_no_tensor_data(cli, kind, tmp_path):
    put(tmp_path, CONTAINERS[kind]({"w": torch.ones(2**24)}), "big")
    cli("inspect", "big")
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = touched_bytes()
    assert "64.0 MiB" in cli("inspect", "big")
    assert touched_bytes() - before < 2**24


def test_convert(cli, models, tmp_path):
    text = cli("convert", "in.pth", "out.pt")
    assert "'ema'" in text
    assert "Left out: 'optimizer', 'epoch', 'loss'" in text
    assert_same(torch.load("out.pt", weights_only=True), models[0])
    cli("convert", "in.pth", "out.safetensors", "--key", "ema", "--dtype", "bf16")
    assert_same(safetensors.torch.load_file("out.safetensors"), models[1].bfloat16())


def test_convert_says_what_it_took_for_a_wrapper(cli, tmp_path):
    source = making.net(skip=making.net(module=small()), head=nn.Linear(2, 2))
    put(tmp_path, saved({"model": source.state_dict()}), "in.pt")
    assert "'skip.module' for wrappers. --keep-wrappers" in cli("convert", "in.pt", "a.pt")
    assert "wrappers" not in cli("convert", "in.pt", "b.pt", "--keep-wrappers")
    assert_same(torch.load("b.pt", weights_only=True), source)


def test_no_overwriting_without_force(cli, models, tmp_path):
    before = (tmp_path / "in.pth").read_bytes()
    assert "--force" in cli("convert", "in.pth", "in.pth", status=1)
    assert (tmp_path / "in.pth").read_bytes() == before
    cli("convert", "in.pth", "in.pth", "--force")
    assert_same(torch.load("in.pth", weights_only=True), models[0])


def test_failures_take_one_line_and_write_nothing(cli, tmp_path):
    put(tmp_path, saved({"a": small().state_dict(), "b": small().state_dict()}), "two")
    put(tmp_path, saved({"w": torch.tensor([1e6])}), "large")
    put(tmp_path, b"<html>\n\x1b[2J", "page")
    assert "No such file" in cli("inspect", "absent\n", status=1)
    assert "web page" in cli("convert", "page", "out.pt", status=1)
    assert "'a', 'b'. Choose one with --key" in cli("convert", "two", "out.pt", status=1)
    assert "'a', 'b'" in cli("convert", "two", "out.pt", "--key", "c", status=1)
    assert "infinity" in cli("convert", "large", "out.pt", "--dtype", "float16", status=1)
    assert "is a folder" in cli("convert", "large", ".", "--force", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large", "page", "two"]


def test_bad_arguments(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a", "b", "--dtype", "int\x1b"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "bfloat16" in line
    assert line.isprintable()


def test_control_characters_never_reach_the_terminal(cli, tmp_path):
    odd = "\x1b]0;title\x07\r\x9b\u202e[red]"
    state = {odd: {f"{odd}.w": torch.ones(1)}, f"{odd}ema": {"a.w": torch.ones(1)}, f"{odd}x": odd}
    put(tmp_path, making.saved_on(odd, state), odd)
    texts = [cli("inspect", odd), cli("inspect", odd, "--json"), cli("convert", odd, f"{odd}.pt")]
    for text in (*texts, cli("inspect", odd, "--key", "x", status=1)):
        assert "[red]" in text
        assert text.replace("\n", "").isprintable()


def test_progress_on_a_terminal(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    path = put(tmp_path, saved(nn.Embedding(2**13, 2**10).state_dict()))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert main(["convert", str(path), str(tmp_path / "out.pt")]) == 0
    assert "Converting" in sys.stderr.getvalue()


@pytest.mark.slow
def test_as_a_module_on_an_ascii_terminal(tmp_path):
    path = put(tmp_path, saved({"größe.w": torch.ones(1)}))
    done = python("-m", "pyhookext", "inspect", path, PYTHONIOENCODING="ascii")
    assert "gr\\xf6\\xdfe.w" in done.stdout
