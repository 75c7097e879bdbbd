import io
import itertools
import re
import sys
import threading

import pytest
import rich
import torch

import pyhookext as hx
from pyhookext.cli import main, show
from pyhookext.log import liveness, reading
from pyhookext.reports import parting
from tests.log.making import batch, logged, make_model, train, wait_for


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["show", *arguments]) == status
        out, err = capsys.readouterr()
        assert (out if status else err) == ""
        return out or err

    return run


def changed_run(folder, change=None, steps=90, seed=0, **options):
    """`change` is called before step 70."""
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=folder, **options):
        train(model, optimizer, range(70), seed)
        if change:
            with torch.no_grad():
                change(model, optimizer)
        train(model, optimizer, range(70, steps), seed)


def test_the_findings_come_first_and_the_summary_is_short(cli, tmp_path):
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log="a") as mon:
        train(model, optimizer, range(4))
        state = mon.state_dict()
        mon.load_state_dict(state)
        train(model, optimizer, range(4, 6))
        model(batch(6) * torch.nan)
    text = cli("a", "--html", "pages/a.html")
    assert text.index(str(hx.open_run("a").findings[0])) < text.index("a: 6 steps, 6 sites; ended.")
    assert "Resumed at step 4." in text
    assert len(text.splitlines()) < 25
    assert "fc1" in (tmp_path / "pages/a.html").read_text()
    assert str(hx.open_run("a")) in cli("a", "--table")

    (tmp_path / "a/attempt1-rank0of1-000000.safetensors").write_text("")
    assert "attempt1-rank0of1-000000.safetensors is damaged" in cli("a")
    mon.report().save("a.json")
    assert "a.json: 6 steps, 6 sites." in cli("a.json")


def test_bad_arguments(cli, capsys):
    assert "Cannot read nowhere" in cli("nowhere", "--follow", status=1)
    logged("a", 0)
    assert "a: 0 steps" in cli("a", "--follow", "--html", "a.html")
    with pytest.raises(SystemExit):
        main(["show", "--html", "a", "a"])
    assert "ends in .html" in capsys.readouterr().err


def test_names_stay_text(cli):
    with hx.watch(torch.nn.Identity(), log="\x1b[2J") as mon:
        mon.tap("\x1b[31m", torch.ones(3))
        mon.step()
    assert "\x1b" not in cli("\x1b[2J", "\x1b[2J", "--html", "\x1b.html")


@pytest.mark.parametrize("long", [False, True])
def test_two_runs_part_at_the_step_and_the_layer_that_changed(cli, tmp_path, monkeypatch, long):
    if long:
        monkeypatch.setattr("pyhookext.monitor.step_log.WINDOW_ROWS", 200)
        monkeypatch.setattr(reading, "MOST_ROWS", 10)
        monkeypatch.setattr(parting, "_ROWS_AT_ONCE", 10)
    changed_run("a")
    changed_run("b", lambda model, _: model.fc2.weight.mul_(8), steps=80)
    first = cli("a", "b", "--html", "both.html").splitlines()[0]
    assert first.startswith("The runs part in step 70, at the output of 'fc2': its ")
    assert "The runs part in step 70" in (tmp_path / "both.html").read_text()
    assert "the same in all steps that both recorded, from 0 to 89." in cli("a", "a")


def test_what_else_sets_two_runs_apart(cli):
    changed_run("a")
    changed_run("rate", lambda _, optimizer: optimizer.param_groups[0].update(lr=0.02))
    text = cli("a", "rate")
    assert "part in step 70, at the learning rate of group 0: its value is 0.01 in a" in text
    assert "The layers follow in step 71, at the output of 'fc1'" in text

    changed_run("rounding", lambda model, _: model.fc1.weight.mul_(1 + 3e-7))
    assert re.search("rounding could, in step 70.*\nUp to step 89, no layer", cli("a", "rounding"))

    changed_run("nan", lambda model, _: model.fc2.bias.fill_(torch.nan), every=5)
    assert "step 70, at the output of 'fc2': it holds NaN or infinity only in nan" in cli(
        "a", "nan"
    )

    changed_run("seed", seed=1)
    assert re.search("from the start, in step 0(.*\n)+Up to step 89, no layer", cli("a", "seed"))
    changed_run("both", lambda model, _: model.fc2.weight.mul_(8), seed=1)
    assert "far apart in step 70, at the output of 'fc2'" in cli("a", "both")

    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log="spike"):
        train(model, optimizer, range(30), seed=1)
        with model.act.register_forward_pre_hook(lambda _, inputs: inputs[0] * 20):
            train(model, optimizer, [30], seed=1)
    assert "far apart in step 30, at the output of 'act'" in cli("a", "spike")

    with hx.watch(torch.nn.Identity(), log="other") as mon:
        mon.tap("x", torch.ones(1))
    assert "no layer in common" in cli("a", "other")


@pytest.mark.parametrize("terminal", [None, "xterm", "dumb"])
def test_follow_keeps_up_until_the_run_ends(tmp_path, monkeypatch, terminal):
    monkeypatch.setattr(show, "POLL_SECONDS", 0.01)
    # Another library may have made rich's shared console, when the output was no terminal.
    rich.get_console()
    # Not capsys, which loses what another thread writes while it is being read.
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    screen.isatty = lambda: bool(terminal)
    monkeypatch.setenv("TERM", terminal or "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    model, optimizer = make_model()

    def shows(text):
        return text in screen.getvalue()

    follower = threading.Thread(
        target=main, args=(["show", str(tmp_path), "--follow"],), daemon=True
    )
    with hx.watch(model, optimizer=optimizer, log=tmp_path):
        train(model, optimizer, range(2))
        follower.start()
        wait_for(lambda: shows("2 steps, 6 sites; running"))
        train(model, optimizer, range(2, 5))
        wait_for(lambda: shows("5 steps, 6 sites; running"))
    follower.join(60)
    assert not follower.is_alive()
    assert shows("5 steps, 6 sites; ended")
    assert shows("\x1b[2K") == (terminal == "xterm")


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [(liveness, "state_of", 1), (liveness, "state_of", 2), (reading, "SegmentFile", 1)],
)
def test_a_run_that_ends_while_it_is_read_is_not_taken_for_killed(
    cli, monkeypatch, module, name, call
):
    monkeypatch.setattr(show, "POLL_SECONDS", 0.01)
    model, optimizer = make_model()
    original, calls = getattr(module, name), itertools.count(1)

    def end_first(*arguments, **options):
        if next(calls) == call:
            train(model, optimizer, range(2, 5))
            mon.close()
        return original(*arguments, **options)

    with hx.watch(model, optimizer=optimizer, log="a") as mon:
        train(model, optimizer, range(2))
        monkeypatch.setattr(module, name, end_first)
        text = cli("a", "--follow")
    assert "killed" not in text
    assert "a: 5 steps, 6 sites; ended." in text
