import csv
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.record.record import REMARKS
from tests.reports.making import HOSTILE_NAMES, chain, hostile_report, small_report, watched
from tests.support import mlp

STORED = Path(__file__).parent / "stored"
ENDINGS = (".html", ".json", ".csv")


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def as_json(report, folder):
    report.save(folder / "run.json")
    return strict_json(folder / "run.json")


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def as_csv(report, folder):
    report.save(folder / "run.csv")
    return csv_rows(folder / "run.csv")


def assert_holds(new, old):
    """Keys may be added within a version. The wording of sentences is not part of it."""
    if isinstance(old, dict):
        for key in old.keys() - {"sentence"}:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old, rel=1e-5) if isinstance(old, float) else old)


def test_json_against_the_tensors(tmp_path):
    saved = as_json(small_report(), tmp_path)
    kept = 2 * torch.tensor([[0.0, 1, 2], [3, 4, 5], [-1, 0, 8]])
    twice, pool = saved["sites"]
    assert (twice["name"], twice["count"], twice["nan"], twice["zeros"]) == ("twice", 18, 9, 2)
    assert twice["std"] == pytest.approx(kept.std().item())
    assert twice["channels"]["max"] == kept.amax(0).tolist()
    assert twice["history"]["step"] == [0, 1]
    assert twice["history"]["mean"] == [pytest.approx(kept.mean().item()), None]
    bins = zip(*(twice["histogram"][key] for key in ("low", "high", "counts")), strict=True)
    assert sum(twice["histogram"]["counts"]) == 9
    assert all(((kept >= low) & (kept <= high)).sum() == count for low, high, count in bins)
    assert saved["first_nonfinite"] == {"step": 1, "name": "twice", "at": "output"}
    assert saved["findings"][0]["others"][0]["name"] == pool["name"]


def test_version_1_stays(tmp_path):
    stored = strict_json(STORED / "version1.json")
    stored["remarks"] = {}
    assert_holds(as_json(small_report(), tmp_path), stored)


def test_csv_has_the_figures_of_the_report(tmp_path):
    report = small_report()
    rows = as_csv(report, tmp_path)
    assert [(row["name"], row["findings"]) for row in rows] == [(x, "nonfinite") for x in report]
    for row, stats in zip(rows, report.values(), strict=True):
        assert (int(row["nan"]), float(row["std"])) == (stats.nan, stats.std)


def test_a_site_that_the_mask_did_not_fit_is_marked(tmp_path):
    report = small_report()
    assert [row["remarks"] for row in as_csv(report, tmp_path)] == ["", "unmasked"]
    saved = as_json(report, tmp_path)
    assert [site["remarks"] for site in saved["sites"]] == [[], ["unmasked"]]
    assert saved["remarks"]["unmasked"] == REMARKS["unmasked"]
    assert "pool [unmasked]" in str(report)
    assert "twice [" not in str(report)
    assert REMARKS["unmasked"] in str(report)


def test_names_stay_text(tmp_path):
    report = hostile_report()
    assert [site["name"] for site in as_json(report, tmp_path)["sites"]][:-1] == HOSTILE_NAMES
    assert all(line.isprintable() for line in str(report).split("\n"))
    rows = as_csv(report, tmp_path)
    assert len(rows) == len(report)
    for cell in (row[key] for row in rows for key in ("name", "type")):
        assert cell.isprintable()
        assert cell.strip()[0] not in "=+-@\uff1d"
    assert "'=HYPERLINK(A1)" in [row["name"] for row in rows]


@pytest.mark.parametrize("histogram", [True, False, hx.Bins(3, 5, 6)])
@pytest.mark.parametrize(
    "values",
    [[], [math.nan], [-math.inf], [0], [3, 3], [1.7e308, -1.7e308, 1.7e308], [5e-324, 1e-310]],
)
def test_odd_values_save_in_every_form(tmp_path, values, histogram):
    x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    report = watched(chain(layer=nn.Identity()), [x, x], histogram=histogram, channel_dim=0)
    assert all(site["count"] == 2 * len(values) for site in as_json(report, tmp_path)["sites"])
    assert all(row["mean"] != "nan" for row in as_csv(report, tmp_path))
    report.save(tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text().endswith("</html>\n")
    assert "indings" in str(report)


def test_a_default_device_does_not_matter(tmp_path):
    first, second = small_report(), small_report()
    for ending in ENDINGS:
        first.save(tmp_path / f"first{ending}")
        with torch.device("meta"):
            second.save(tmp_path / f"second{ending}")
        assert len({file.read_text() for file in tmp_path.glob(f"*{ending}")}) == 1


@pytest.mark.parametrize("ending", [".html", ".json"])
def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch, ending):
    def fail(*_, **__):
        raise OSError("disk full")

    path = tmp_path / f"run{ending}"
    path.write_text("old")
    monkeypatch.setattr(json, "dumps", fail)
    with pytest.raises(OSError, match="disk full"):
        small_report().save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_paths(tmp_path):
    report = hx.watch(mlp()).report()
    for ending in ENDINGS:
        report.save(str(tmp_path / "new" / f"RUN{ending.upper()}"))
    assert strict_json(tmp_path / "new" / "RUN.JSON")["sites"] == []
    with pytest.raises(ValueError, match=r"\.html, \.json or \.csv, but found .*run\.txt"):
        report.save(tmp_path / "run.txt")
    with pytest.raises(hx.Error, match="Expected a path"):
        report.save(3)


def test_a_pickle_grows_with_the_sites_and_not_with_their_square():
    report = watched(nn.Sequential(*(nn.Identity() for _ in range(20))), [torch.randn(9)])
    pickled = pickle.dumps(report)
    assert len(pickled) < 20 * 100_000
    assert str(pickle.loads(pickled)) == str(report)
