import copy
import gc
import os
import shutil
import signal
import threading
import time
import warnings

import pytest
import torch

import pyhookext as hx
from pyhookext.log import liveness
from pyhookext.monitor import step_log
from tests.log.making import assert_holds, assert_same, batch, logged, make_model, train, wait_for

ALL_ATS = ("input", "output", "grad_output", "param", "param_grad", "param_update")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"at": ALL_ATS, "channel_dim": -1},
        {"every": 3, "histogram_every": 2},
        {"histogram": False},
        {"histogram": hx.Bins(8, -1, 1)},
    ],
)
def test_the_log_holds_what_the_monitor_does(tmp_path, short_windows, options):
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=tmp_path, **options) as mon:
        train(model, optimizer, range(12))
        assert_same(hx.open_run(tmp_path), mon.report())
        train(model, optimizer, range(12, 30))
        model(batch(30))
    assert len(list(tmp_path.glob("*[0-9].safetensors"))) > 1
    assert_same(hx.open_run(tmp_path), mon.report())


@pytest.mark.parametrize("history", [0, 5])
def test_it_keeps_the_steps_that_the_monitor_drops(tmp_path, short_windows, history):
    outputs = logged(tmp_path, 40, history=history)
    assert_holds(hx.open_run(tmp_path), outputs)


def test_training_is_the_same_with_a_log(tmp_path):
    plain = train(*make_model(), range(5))
    assert all(x.equal(plain[step]) for step, x in logged(tmp_path, 5).items())


def test_a_reset_of_the_monitor_leaves_the_log_whole(tmp_path):
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=tmp_path) as mon:
        outputs = train(model, optimizer, range(4))
        mon.reset()
        outputs |= train(model, optimizer, range(4, 9))
    assert_holds(hx.open_run(tmp_path), outputs)


@pytest.mark.parametrize("without", [torch.no_grad, torch.inference_mode])
def test_validation_is_no_part_of_a_training_step(tmp_path, short_windows, without):
    model, optimizer = make_model()
    outputs = {}
    with hx.watch(model, optimizer=optimizer, log=tmp_path) as mon:
        for step in range(12):
            outputs |= train(model, optimizer, [step])
            with without():
                model(batch(step) + 1000)
    for source in (mon, hx.open_run(tmp_path)):
        assert source.history("fc1")["max"].tolist() == pytest.approx(
            [each.max().item() for each in outputs.values()]
        )


@pytest.mark.parametrize("same_process", [False, True])
@pytest.mark.parametrize("saved_at", [0, 7])
def test_repeated_steps_replace_the_old_ones(tmp_path, short_windows, same_process, saved_at):
    model, optimizer = make_model()
    mon = hx.watch(model, optimizer=optimizer, log=tmp_path)
    outputs = train(model, optimizer, range(saved_at))
    state = mon.state_dict()
    abandoned = train(model, optimizer, range(saved_at, 20))
    model(batch(20) * torch.nan)
    if not same_process:
        mon.close()
        mon = hx.watch(model, optimizer=optimizer, log=tmp_path)
    mon.load_state_dict(state)
    with pytest.warns(hx.Notice, match="attempt=1") if saved_at == 0 else mon, mon:
        again = train(model, optimizer, range(saved_at, 15), seed=1)

    run = hx.open_run(tmp_path)
    assert_holds(run, outputs | again)
    assert run.first_nonfinite() is None
    first = hx.open_run(tmp_path, attempt=1)
    assert first.history("fc1")["step"].tolist() == [*outputs, *abandoned]
    assert first.first_nonfinite() == hx.NonFinite(20, "fc1", "output")
    with pytest.raises(ValueError, match="attempts 1, 2, but found 3"):
        hx.open_run(tmp_path, attempt=3)


def test_resuming_in_the_middle_of_a_window(tmp_path):
    outputs = logged(tmp_path, 10)
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=tmp_path) as mon:
        mon.load_state_dict({**mon.state_dict(), "step": 4})
        outputs |= train(model, optimizer, range(4, 12), seed=1)
    assert_holds(hx.open_run(tmp_path), outputs, histogram=False)


def test_resuming_with_another_number_of_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    by_rank = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        by_rank.append(logged(tmp_path, 6, seed=rank))
    monkeypatch.delenv("WORLD_SIZE")
    outputs = {step: torch.cat([each[step] for each in by_rank]) for step in range(4)}
    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=tmp_path) as mon:
        mon.load_state_dict({**mon.state_dict(), "step": 4})
        outputs |= train(model, optimizer, range(4, 8), seed=2)
    assert_holds(hx.open_run(tmp_path), outputs, histogram=False)


def test_a_start_that_takes_no_step_replaces_nothing(tmp_path):
    outputs = logged(tmp_path, 3)
    logged(tmp_path, 0)
    assert_holds(hx.open_run(tmp_path), outputs)


def test_steps_and_incidents_reach_the_disk_while_the_run_does_something_else(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(step_log, "FIRST_INTERVAL", 0.02)
    monkeypatch.setattr(step_log, "INTERVAL", 0.02)
    folder, (model, optimizer) = tmp_path / "run", make_model()

    def on_disk():
        """In this process, opening the folder itself would flush the log."""
        seen = tmp_path / str(time.monotonic_ns())
        seen.mkdir()
        copies = [shutil.copy(each, seen) for each in folder.glob("*.safetensors")]
        return hx.open_run(seen) if copies else None

    with hx.watch(model, optimizer=optimizer, log=folder, every=50, on_nonfinite="skip") as mon:
        train(model, optimizer, range(3))
        assert wait_for(on_disk).history("fc1")["step"].tolist() == [0]
        with warnings.catch_warnings(), model.act.register_forward_hook(lambda *x: x[2] / 0):
            warnings.simplefilter("ignore", hx.Notice)
            train(model, optimizer, [3])
        assert wait_for(lambda: on_disk().incidents)[0].step == 3
        train(model, optimizer, range(4, 60))
        state = mon.state_dict()
    with hx.watch(model, optimizer=optimizer, log=folder) as resumed:
        resumed.load_state_dict(state)
        train(model, optimizer, [60])
    assert hx.open_run(folder).incidents == mon.incidents


def test_a_folder_that_holds_something_else_is_refused(tmp_path):
    (tmp_path / "model.safetensors").write_text("weights")
    with pytest.raises(ValueError, match=r"holds 'model.safetensors'. Give the log a folder"):
        logged(tmp_path, 1)
    with pytest.raises(ValueError, match="Expected log to be a folder"):
        logged(tmp_path / "model.safetensors", 1)
    with pytest.raises(TypeError, match="goes in to="):
        logged(print, 1)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_what_a_file_manager_or_a_run_leaves_is_not_something_else(tmp_path):
    for name in (".DS_Store", "Thumbs.db", "report.html"):
        (tmp_path / name).write_text("x")
    (tmp_path / "incidents").mkdir()
    outputs = logged(tmp_path, 2)
    assert_holds(hx.open_run(tmp_path), outputs)


def test_a_second_monitor_is_refused_until_the_first_is_gone(tmp_path):
    model, optimizer = make_model()
    before = signal.getsignal(signal.SIGTERM), set(threading.enumerate())
    hx.watch(model, optimizer=optimizer, log=tmp_path)
    outputs = train(model, optimizer, range(2))
    with pytest.raises(ValueError, match="a monitor of this process still writes"):
        logged(tmp_path, 1)
    train(*copy.deepcopy((model, optimizer)), range(3))
    del model, optimizer
    gc.collect()
    logged(tmp_path, 0)
    assert_holds(hx.open_run(tmp_path), outputs)
    assert signal.getsignal(signal.SIGTERM) == before[0]
    wait_for(lambda: set(threading.enumerate()) <= before[1])


def test_a_run_on_another_host_is_alive_while_it_renews_its_marker(tmp_path, monkeypatch):
    monkeypatch.setattr(step_log, "FIRST_INTERVAL", 0.02)
    folder, (model, optimizer) = tmp_path / "run", make_model()
    with hx.watch(model, optimizer=optimizer, log=folder) as mon:
        outputs = train(model, optimizer, range(2))
        mon.state_dict()
        left_behind = shutil.copytree(folder, tmp_path / "copy")
        monkeypatch.setattr("platform.node", lambda: "another")
        with pytest.raises(ValueError, match=r"a run on '.*' still writes there"):
            logged(folder, 1)
        monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.2)
        logged(left_behind, 0)
    assert_holds(hx.open_run(left_behind), outputs)


def test_a_disk_that_hangs_does_not_hold_training(tmp_path, short_windows, monkeypatch):
    monkeypatch.setattr(step_log, "PATIENCE_SECONDS", 0.05)
    model, optimizer = make_model()
    answers = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: answers.wait())
    with hx.watch(model, optimizer=optimizer, log=tmp_path) as mon:
        with pytest.warns(hx.Notice, match="a write has taken more than") as caught:
            train(model, optimizer, range(60))
        monkeypatch.setattr(step_log, "PATIENCE_SECONDS", 30)
        answers.set()
        wait_for(lambda: not mon._stepper.log._stalled)
        train(model, optimizer, range(60, 70))
    assert len(caught) == 1
    assert hx.open_run(tmp_path).history("fc1")["step"][-10:].tolist() == list(range(60, 70))


def test_the_disk_holds_at_most_100_bytes_per_site_and_step(tmp_path, monkeypatch):
    """At its worst: the steps are so slow that each could end a window."""
    monkeypatch.setattr(step_log, "FIRST_INTERVAL", 0.0001)
    monkeypatch.setattr(step_log, "INTERVAL", 0.0001)
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(50)))
    with hx.watch(model, at="output", log=tmp_path) as mon:
        for _ in range(50):
            model(torch.ones(1000))
            mon.step()
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 100 * 50 * 50
