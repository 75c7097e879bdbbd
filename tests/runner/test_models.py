"""What `pyhookext run` finds in a script, and what it leaves behind."""

import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch

import pyhookext as hx
from tests.support import python

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")
LAYERS = ["fc1", "drop", "fc2"]


def watch(script, folder, *options, status=0):
    command = "-m", "pyhookext", "run", "--every", "1", "--out", "out", *options, SCRIPTS / script
    return python(*command, cwd=folder, status=status)


def printed_by_plain_python(script, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    return capsys.readouterr().out


def runs_in(folder):
    return {each.name: hx.open_run(each) for each in (folder / "out").iterdir()}


def steps(run, name, at="output"):
    return run.history(name, at)["step"].tolist()


def test_each_trained_model_is_found_from_its_first_step(tmp_path, capsys, monkeypatch):
    done = watch("shapes.py", tmp_path)
    assert done.stdout == printed_by_plain_python("shapes.py", tmp_path, capsys, monkeypatch)
    runs = runs_in(tmp_path)
    assert all((tmp_path / "out" / name / "report.html").exists() for name in runs)
    assert not any(each.incidents for each in runs.values())
    assert list(runs.pop("Distiller")) == ["backbone", *(f"online.{each}" for each in LAYERS)]
    assert steps(runs.pop("Resumed"), "fc1") == [2, 3, 4]

    # The loss of these is the sum of the outputs of 8 samples, whatever scale it is given.
    summed = ["OptimizerLast", "Head", "TwoOptimizers", "TwoPhases", "Nested", "PartsCalled"]
    summed += ["Scaled", "Copied", "OwnMonitor", "Parallel", "CompiledModel", "CompiledStep"]
    assert set(runs) == {*summed, "Student", "Generator", "Critic", "Encoder", "Closure"}
    for name, run in runs.items():
        assert list(run) == LAYERS, name
        assert steps(run, "fc1") == steps(run, "fc2", "grad_output") == [0, 1, 2], name
    for name in summed:
        gradients = runs[name].history("fc2", "grad_output")
        assert gradients["count"].tolist() == [32] * 3, name
        assert gradients["mean"].tolist() == [1] * 3, name


def test_lightning_and_the_transformers_trainer(tmp_path, capsys, monkeypatch):
    pytest.importorskip("lightning")
    pytest.importorskip("transformers")
    done = watch("trainers.py", tmp_path)
    assert done.stdout == printed_by_plain_python("trainers.py", tmp_path, capsys, monkeypatch)
    runs = runs_in(tmp_path)
    assert set(runs) == {"Regressor", "generator", "critic", "GPT2LMHeadModel"}
    assert list(runs["Regressor"]) == ["net.0", "net.1", "net.2"]
    # Two batches a step, and none of the validation before and after.
    assert runs["Regressor"].history("net.2")["count"].tolist() == [2 * 8 * 4] * 3
    assert steps(runs["generator"], "0") == steps(runs["critic"], "0") == [0, 1, 2]
    assert steps(runs["GPT2LMHeadModel"], "lm_head", "grad_output") == [0, 1, 2]


def test_a_bad_step_is_skipped_and_explained_and_a_crash_still_reports(tmp_path):
    done = watch("faults.py", tmp_path, "--on-nonfinite", "skip", status=1)
    # The weights are those of a run without that batch, and our own failure stopped nothing.
    assert done.stdout == "True\n4\n"
    assert done.stderr.count("stops watching Unlucky") == 1
    runs = runs_in(tmp_path)
    (incident,) = runs["Root"].incidents
    assert (incident.step, incident.op, incident.samples) == (3, "sqrt", (5,))
    assert "x[:, :1].sqrt()" in done.stderr.partition("MemoryError: the script's own")[2]
    assert steps(runs["Unlucky"], "fc1") == [0, 1]
    assert (tmp_path / "out/Root/report.html").exists()
    (saved,) = (tmp_path / "out/Root/incidents").iterdir()
    assert torch.load(saved, weights_only=True)["incident"]["step"] == 3


def test_without_an_optimizer_a_call_is_a_step_and_sigterm_leaves_the_page(tmp_path):
    options = "--layers", "Linear", "--at", "output,grad_output", "--no-explain"
    done = watch("inference.py", tmp_path, *options, status=-signal.SIGTERM)
    run = hx.open_run(tmp_path / "out")
    assert list(run) == ["0", "2"]
    assert run.history("2")["count"].tolist() == [2, 4, 6, 8, 10]
    assert steps(run, "2", "grad_output") == [3]
    assert "each call is a step" in done.stderr
    assert (tmp_path / "out/report.html").exists()


def test_ranks_share_one_new_folder_and_one_report(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    command = "-m", "pyhookext", "run", "--on-nonfinite", "skip", SCRIPTS / "ranks.py"
    done = python(*launcher, "--nproc-per-node", "2", *command, cwd=tmp_path)
    (folder,) = (tmp_path / "pyhookext-runs").iterdir()
    run = hx.open_run(folder)
    # Only step 0 is recorded by default, and the guard sees them all.
    assert run.history("2")["count"].tolist() == [2 * 8]
    assert [(x.step, x.rank, x.samples) for x in run.incidents] == [(2, 1, (6,))]
    assert done.stderr.count("the report on") == 1
    assert (folder / "report.html").exists()
