"""`hx.open_run` on a saved report."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reports.making import chain, hostile_report, small_report, watched
from tests.support import mlp

STORED = Path(__file__).parent / "stored"
COUNTS = ("count", "nan", "posinf", "neginf", "zeros")
FIGURES = (*COUNTS, "mean", "std", "min", "max", "absmax", "rms", "l1", "l2")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_reads_alike(found, expected, ats):
    assert (str(found), found.findings) == (str(expected), expected.findings)
    assert found.first_nonfinite() == expected.first_nonfinite()
    for at in ats:
        assert list(found.at(at)) == list(expected.at(at))
        for name, stats in expected.at(at).items():
            twin = found.at(at)[name]
            assert_equal(*([getattr(x, key) for key in FIGURES] for x in (twin, stats)))
            assert_equal(found.history(name, at), expected.history(name, at))
            for part in ("histogram", "channels"):
                parts = (getattr(x, part) for x in (twin, stats))
                assert_equal(*(each if each is None else vars(each) for each in parts))


@pytest.mark.parametrize("histogram", [True, False, hx.Bins(7, -0.5, 0.7)])
def test_a_saved_report_reads_and_prints_as_it_did(tmp_path, histogram):
    ats, batches = ("output", "grad_input", "param"), [*torch.randn(20, 9, 8), torch.ones(1, 8) / 0]
    report = watched(mlp(), batches, at=ats, layers="fc*", histogram=histogram, channel_dim=-1)
    report.save(tmp_path / "run.json")
    opened = hx.open_run(tmp_path / "run.json")
    assert_reads_alike(opened, report, ats)
    with pytest.raises(KeyError, match="not selected"):
        opened["act"]
    for ending in ("json", "csv"):
        report.save(tmp_path / f"first.{ending}")
        opened.save(tmp_path / f"second.{ending}")
        assert (tmp_path / f"first.{ending}").read_text() == (
            tmp_path / f"second.{ending}"
        ).read_text()


@pytest.mark.parametrize("values", [[], [math.nan], [0], [1.7e308, -1.7e308], [5e-324, 1e-310]])
def test_odd_values_come_back(tmp_path, values):
    report = watched(chain(layer=nn.Identity()), [torch.tensor(values, dtype=torch.float64)] * 2)
    report.save(tmp_path / "run.json")
    assert_reads_alike(hx.open_run(tmp_path / "run.json"), report, ["output"])


def test_names_come_back_however_an_editor_saved_the_file(tmp_path):
    report, path = hostile_report(), tmp_path / "run.json"
    report.save(path)
    text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert_reads_alike(hx.open_run(path), report, ["output"])


@pytest.mark.parametrize("bins", ["log_bins", "equal_bins", "none_bins", ""])
def test_files_of_the_first_release_open_whole(bins):
    path = STORED / f"version1{bins and '_'}{bins}.json"
    report, saved = hx.open_run(path), json.loads(path.read_text())
    assert [each.sentence for each in report.findings] == [x["sentence"] for x in saved["findings"]]
    assert (first := report.first_nonfinite()) is None or vars(first) == saved["first_nonfinite"]
    assert (first is None) == (saved["first_nonfinite"] is None)
    for site in saved["sites"]:
        stats, history = (
            report.at(site["at"])[site["name"]],
            report.history(site["name"], site["at"]),
        )
        assert [getattr(stats, key) for key in FIGURES] == [site[key] for key in FIGURES]
        for key, column in site["history"].items():
            # The norm takes a square root, which torch rounds differently from one CPU to the next.
            slack = 2 * sys.float_info.epsilon * (key == "l2")
            expected = [math.nan if each is None else each for each in column]
            assert history[key].tolist() == pytest.approx(expected, slack, abs=0, nan_ok=True)
        if site["channels"]:
            assert stats.channels.std.tolist() == site["channels"]["std"]
        if expected := site["histogram"]:
            found, used = stats.histogram, stats.histogram.counts > 0
            assert found.counts[used].tolist() == expected["counts"]
            assert found.edges[:-1][used].tolist() == expected["low"]
            assert (found.below, found.above) == (expected["below"], expected["above"])


def test_files_of_the_first_release_print_the_same_rows():
    reports = (hx.open_run(STORED / f"version1_{x}_bins.json") for x in ("log", "equal", "none"))
    printed = "\n".join(map(str, reports)).splitlines()
    assert set(printed) >= set((STORED / "version1_printed.txt").read_text("utf-8").splitlines())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "damaged"),
        (lambda text: "[]", "other JSON"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "Upgrade"),
        (lambda text: text.replace('"step": [0, 1]', '"step": [0]'), "damaged"),
        (lambda text: text.replace('"count": 18', '"count": "many"'), "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    small_report().save(path := tmp_path / "run.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(hx.Error, match=message) as error:
        hx.open_run(path)
    assert "run.json" in str(error.value)


def test_other_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="Check the path"):
        hx.open_run(tmp_path / "run.json")
    with pytest.raises(ValueError, match=r"save it as \.json"):
        hx.open_run(tmp_path / "run.html")
