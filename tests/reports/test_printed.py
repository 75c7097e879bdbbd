"""What `print(report)` and `report.table()` say."""

import json
import math
import re
import textwrap

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.reports.making import (
    chain,
    deep_run,
    drifting_run,
    experts_report,
    mixtral_run,
    watched,
    with_incidents,
)


@pytest.fixture(scope="module")
def spiked():
    return deep_run(lambda step: 200 if step == 30 else 1)


def row(text, start):
    (line,) = (x for x in text.splitlines() if x.startswith(f"{start}  "))
    return line[len(start) :].split()


def test_a_deep_model_is_folded_but_for_the_site_that_is_off(spiked):
    report, _ = spiked
    text = str(report)
    assert text.startswith("Findings\n  warning  The output of 'layers.17.down' spikes in step 30")
    assert len(text.splitlines()) < 25
    assert "<- spike" in " ".join(row(text, "  layers.17.down"))

    rest = [report[f"layers.{n}.down"] for n in range(20) if n != 17]
    kind, count, mean, _, low, high, *_, by_depth = row(text, "layers.*.down (19 of 20)")
    assert (kind, count) == ("Linear", f"{sum(x.count for x in rest):,}")
    expected = sum(x.mean for x in rest) / 19, min(x.min for x in rest), max(x.max for x in rest)
    assert [float(x) for x in (mean, low, high)] == pytest.approx(expected, rel=1e-3)
    assert by_depth.index(max(by_depth)) == 17


def test_the_whole_table_has_every_site(spiked):
    report, _ = spiked
    text = report.table()
    assert "layers.*" not in text
    for name, stats in report.items():
        assert float(row(text, name)[3]) == pytest.approx(stats.std, rel=1e-3)


def test_the_loss_and_the_learning_rate(spiked):
    report, losses = spiked
    first, peak, last = (f"{losses[step]:.4g} in step {step}" for step in (0, 30, 39))
    assert f"{first}, up to {peak}, {last}" in " ".join(row(str(report), "loss"))
    assert "1e-07 in step 0, 4e-06 in step 39" in " ".join(row(str(report), "learning rate"))


def test_layers_that_are_only_numbered_keep_their_rows():
    layers = {f"conv{n}": nn.Identity() for n in (1, 2, 3)}
    model = chain(**layers, rest=nn.Sequential(*(nn.Tanh() for _ in range(50))))
    text = str(watched(model, [torch.randn(9)], at="output"))
    names = re.findall(r"^(\S+(?: \(\d+\))?) +(?:Identity|Tanh)", text, re.MULTILINE)
    assert names == [*layers, "rest.* (50)"]


def test_the_first_incidents_are_whole_and_the_rest_counted(spiked):
    report = with_incidents(spiked[0], range(10, 30), summary="\x1b[2J")
    text = str(report)
    assert text.startswith('Incidents\n  \\x1b[2J in step 10.\n    File "model.py", line 7\n')
    assert text.count("model.py") == 3
    assert "And 17 more, in steps 13, 14, 15, 16, 17, ..., 29." in text
    assert report.table().count("model.py") == 20


def test_a_real_incident_comes_first_and_survives_the_json(tmp_path):
    def gain(step):
        return math.nan if step == 2 else 1

    with pytest.warns(hx.Notice, match="not applied"):
        report, _ = deep_run(gain, steps=4, on_nonfinite="skip", explain=True)
    (incident,), text = report.incidents, str(report)
    assert (incident.step, incident.name) == (2, "layers.17")
    assert text.startswith(f"Incidents\n{textwrap.indent(str(incident), '  ')}\n\nFindings")

    report.save(tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["incidents"][0]["line"] == incident.line
    opened = hx.open_run(tmp_path / "run.json")
    assert (opened.incidents, str(opened)) == (report.incidents, text)


def test_advice_on_precision_comes_last():
    text = str(watched(chain(layer=nn.Identity()), [torch.tensor([1.0, 500])], at="output"))
    assert text.startswith("No findings.")
    assert "would overflow float8_e4m3fn" in text.splitlines()[-1]


def test_the_load_of_experts_that_are_modules():
    text = str(experts_report([[1, 6, 0, 3], [1, 8, 0, 1]]))
    assert "expert 1 of 4 takes 70%, and 1 got nothing" in text


def test_the_load_behind_a_router_of_transformers(tmp_path):
    run, tokens = mixtral_run(tmp_path)
    shares = tokens.sum(0) / tokens.sum()
    assert f"expert {shares.argmax()} of 4 takes {shares.max():.0%}" in str(run)


def test_a_logged_run_shows_how_a_distribution_moved(tmp_path):
    text = str(drifting_run(tmp_path))
    for steps, std in (("  steps 0 to 3", 1), ("  steps 4 to 7", 5)):
        deviations = [float(x) / std for x in row(text, steps)]
        assert deviations == pytest.approx([-3.1, -2, -1, 0, 1, 2, 3.1], abs=0.2)
