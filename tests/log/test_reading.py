import json
import os
import pickle
import random
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch

import pyhookext as hx
from pyhookext.log import reading, segment
from tests.log.making import assert_holds, assert_same, logged, make_model, train

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large log stays on disk until its parts are asked for."""
    if request.param == "large":
        monkeypatch.setattr(reading, "SMALL", 0)
        monkeypatch.setattr(reading, "MOST_ROWS", 10)


def three_segments(folder):
    model, optimizer = make_model()
    outputs = {}
    with hx.watch(model, optimizer=optimizer, log=folder) as mon:
        for first in (0, 4, 8):
            mon.state_dict()
            outputs |= train(model, optimizer, range(first, first + 4))
    return outputs, sorted(folder.glob("*.safetensors"))


def test_a_log_of_version_1_opens_whole():
    run = hx.open_run(STORED / "version1")
    expected = json.loads((STORED / "version1.json").read_text())
    history = run.history("fc1")
    assert history["step"].tolist() == [0, 1, 2, 3, 4, 5]
    assert history["mean"].tolist() == pytest.approx(expected["means"], abs=1e-6)
    assert run["fc1"].channels.max.tolist() == pytest.approx(expected["channel_maxima"])
    assert run["fc1"].histogram.counts.sum() == 6 * 16 * 8
    assert hx.open_run(STORED / "version1", attempt=1).first_nonfinite().step == 4


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: safetensors.torch.save_file({"weight": torch.ones(2)}, path),
    ],
    ids=["missing", "empty", "cut", "zeros", "foreign"],
)
@pytest.mark.parametrize("number", [0, 2])
def test_a_damaged_segment_is_named_and_the_rest_opens(tmp_path, size, damage, number):
    outputs, paths = three_segments(tmp_path)
    damage(paths[number])
    with pytest.warns(hx.Notice, match=paths[number].name) as caught:
        run = hx.open_run(tmp_path)
    assert len(caught) == 1
    assert_holds(run, {step: x for step, x in outputs.items() if step // 4 != number})


def test_no_changed_bit_gives_a_wrong_figure_in_silence(tmp_path, size):
    _, (_, path, _) = three_segments(tmp_path)
    whole, good = hx.open_run(tmp_path), path.read_bytes()
    whole.table()
    chooser = random.Random(0)
    for _ in range(20):
        changed = bytearray(good)
        changed[chooser.randrange(len(good))] ^= 1 << chooser.randrange(8)
        path.write_bytes(changed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (run := hx.open_run(tmp_path)).table()
        if caught:
            assert path.name in str(caught[0].message)
        else:
            assert_same(run, whole)


def test_a_later_version_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(segment, "VERSION", 2)
        logged(tmp_path, 1)
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        hx.open_run(tmp_path)


@pytest.mark.parametrize("name", ["copy of a (1)", "läuft\n", os.fsdecode(b"\xff")], ids=ascii)
def test_a_folder_as_copying_and_syncing_leave_it(tmp_path, size, name):
    outputs, paths = three_segments(tmp_path / "a")
    folder = shutil.copytree(tmp_path / "a", tmp_path / name)
    for stray in (".DS_Store", f"._{paths[0].name}", f".{paths[1].name}.Xy12Zq", "notes.txt"):
        (folder / stray).write_bytes(b"\0\5\26\7")
    shutil.copy(paths[0], folder / f"{paths[0].stem} (conflicted copy).safetensors")
    # A sync that deletes nothing keeps these from while the run went on.
    (folder / "attempt1-rank0of1.partial").write_bytes(b"half")
    (folder / "attempt1-rank0of1.running").write_text('{"host": "cluster", "pid": 1}')
    assert_holds(hx.open_run(folder), outputs)

    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=folder) as mon:
        mon.load_state_dict({**mon.state_dict(), "step": 12})
        outputs |= train(model, optimizer, [12])
    assert_holds(hx.open_run(folder), outputs)


def test_what_is_no_log_says_what_to_open(tmp_path):
    logged(tmp_path / "a", 1)
    with pytest.raises(ValueError, match="subfolders hold the runs 'a'"):
        hx.open_run(tmp_path)
    with pytest.raises(ValueError, match="Pass the folder"):
        hx.open_run(next(tmp_path.glob("a/*.safetensors")))
    with pytest.raises(FileNotFoundError):
        hx.open_run(tmp_path / "b")
    (tmp_path / "b").mkdir()
    with pytest.raises(ValueError, match="there is none"):
        hx.open_run(tmp_path / "b")


def test_a_run_is_a_report(tmp_path, size):
    outputs, _ = three_segments(tmp_path / "a")
    run = hx.open_run(tmp_path / "a")
    assert isinstance(run, hx.Report)
    assert list(run) == ["fc1", "act", "fc2"]
    assert_holds(pickle.loads(pickle.dumps(run)), outputs)
    run.save(tmp_path / "a.json")
    assert_holds(hx.open_run(tmp_path / "a.json"), outputs)
    logged(tmp_path / "empty", 0)
    assert "Nothing seen" in str(hx.open_run(tmp_path / "empty"))


def test_a_long_run_is_thinned_to_real_steps_that_keep_what_stands_out(tmp_path, monkeypatch):
    monkeypatch.setattr("pyhookext.monitor.step_log.WINDOW_ROWS", 333)
    monkeypatch.setattr(reading, "MOST_ROWS", 600)
    values = 1 + torch.rand(3000, 4) / 10
    values[:, 3] = -torch.inf
    values[777, 0], values[1234], values[2001, 1] = 500, 30, torch.nan
    with hx.watch(torch.nn.Identity(), at="output", log=tmp_path) as mon:
        for each in values:
            mon.tap("x", each)
            mon.step()
    run = hx.open_run(tmp_path)
    expected = values.nan_to_num(0, neginf=0).amax(1).double()
    assert run.history("x")["max"].equal(expected)
    thinned = run._record.steps_of(0)
    assert len(thinned["step"]) < 600
    assert {0, 777, 1234, 2001, *range(2900, 3000)} <= set(thinned["step"].tolist())
    assert thinned["max"].equal(expected[thinned["step"]])
    assert run.first_nonfinite().step == 2001


def test_the_findings_of_a_thinned_run_are_those_of_the_whole(tmp_path, monkeypatch):
    model = torch.nn.ModuleDict({name: torch.nn.Identity() for name in ("a", "rare", "stops")})
    with hx.watch(model, at="output", log=tmp_path, history=0) as mon:
        for step in range(3099):
            runs = {"a": True, "rare": step % 25 == 0, "stops": step < 2000}
            for name in filter(runs.get, model):
                model[name](torch.randn(64) * (50 if (name, step) == ("a", 1234) else 1))
            mon.step()
    whole = hx.open_run(tmp_path).findings
    monkeypatch.setattr(reading, "MOST_ROWS", 900)
    for findings in (whole, hx.open_run(tmp_path).findings):
        assert {(x.kind, x.name) for x in findings} == {("spike", "a"), ("stopped_firing", "stops")}
        assert [x.step for x in findings if x.kind == "spike"] == [1234]


def test_to_pandas(tmp_path, size, monkeypatch):
    outputs, _ = three_segments(tmp_path)
    run = hx.open_run(tmp_path)
    table = run.to_pandas()
    assert len(table) == 12 * 3 * 2
    own = table.query("name == 'fc1' and at == 'output'")
    assert own["step"].tolist() == list(outputs)
    assert own["std"].tolist() == pytest.approx([each.std().item() for each in outputs.values()])
    assert run.to_pandas("fc1", at="output")["std"].tolist() == own["std"].tolist()
    with pytest.raises(KeyError, match="closest names are 'fc"):
        run.to_pandas(["fc1", "fc3"])
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        run.to_pandas()
