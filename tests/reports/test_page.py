"""The page in a real browser."""

import math
import re
from pathlib import Path
from statistics import median

import pytest
import torch
from torch import nn

import pyhookext as hx
from examples import demo
from pyhookext.log import reading
from pyhookext.reports.page import render
from tests.reports.browser import Browser
from tests.reports.making import (
    HOSTILE_NAMES,
    chain,
    deep_run,
    drifting_run,
    experts_report,
    hostile_report,
    mixtral_run,
    small_report,
    watched,
    with_incidents,
)
from tests.support import Apply, mlp, need_tool

pytestmark = pytest.mark.slow
NAMES = "#rows button"
FAULT_PIXELS = """{
  const {width, height} = canvas = document.querySelector("canvas");
  const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
  [...Array(width * height).keys()]
    .filter((i) => data[4 * i] > 230 && data[4 * i + 1] < 60 && data[4 * i + 3])
    .map((i) => [(i % width) / width, Math.floor(i / width) / height]);
}"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need_tool("chromium")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(report):
        report.save(tmp_path / "run.html")
        browser.open(tmp_path / "run.html")
        return browser

    yield show
    assert browser.complaints() == []


@pytest.fixture(scope="module")
def spiked():
    return deep_run(lambda step: 200 if step == 30 else 1)


def numbers(text):
    return [float(x.replace(",", "")) for x in re.findall(r"-?\d[\d,]*\.?\d*(?:e-?\d+)?", text)]


def test_the_demo_names_its_fault(browser, tmp_path, capsys):
    demo.main(tmp_path / "demo.html")
    cause = r"log1p made \d+ NaN in 'block3\.act'.*\n.*demo\.py.*\n.*# The fault"
    assert re.search(cause, capsys.readouterr().out)
    browser.open(tmp_path / "demo.html")
    assert re.match(cause, browser.texts(".finding button")[0])
    assert browser.texts("#detail h2") == ["block3.act"]
    assert browser.complaints() == []


def test_sorting_filtering_and_choosing(show):
    report = watched(mlp(), [torch.randn(64, 8) for _ in range(3)])
    page = show(report)
    assert page.texts(NAMES) == ["fc1", "act", "fc2"]
    shown = [float(text) for text in page.texts("#rows td:nth-child(4)")]
    assert shown == pytest.approx([each.std for each in report.values()], rel=0.005)

    ascending = sorted(report, key=lambda name: report[name].min)
    for expected in (ascending[::-1], ascending):
        page.click("#headings th:nth-child(5) button")
        assert page.texts(NAMES) == expected

    page.click("canvas", across=0.9, down=0.5)
    assert page.texts("#tip")[0].startswith("act, step 2\nRMS")
    page.click("#ats button:nth-child(2)")
    assert page.texts("#detail h2") == ["act"]
    assert page.texts("#detail p")[0].startswith("grad_output")

    page.click("#filter")
    page.call("Input.insertText", text="relu")
    assert page.texts(NAMES) == ["act"]
    page.call("Input.insertText", text="?")
    assert page.texts("#heat") == ["No site matches the filter."]


def test_channels_and_remarks(show):
    page = show(small_report())
    assert page.texts("#rows .note") == ["unmasked"]
    assert "the mask does not fit" in page.texts("#footnotes")[0]
    assert "Largest: 16 in #2, 8 in #1, 6 in #0." in page.texts("#detail")[0]
    page.click("#detail div:last-child > svg", across=0.1)
    assert page.texts("#tip")[0].startswith("channel 0\nRMS 3.65, peak 6")


def assert_names_are_text(page):
    shown = page.texts(NAMES)
    assert len(shown) == len(HOSTILE_NAMES) + 1
    assert {name for name in HOSTILE_NAMES if name.isprintable()} < set(shown)
    assert all(name.isprintable() for name in shown)
    page.run(f"document.querySelectorAll('{NAMES}, .finding button').forEach(x => x.click())")
    assert page.run("typeof hacked") == "undefined"
    assert page.texts("img, b, iframe") == []
    assert page.run("document.documentElement.scrollWidth <= innerWidth")


def test_hostile_names(show):
    assert_names_are_text(show(hostile_report()))


def test_in_a_notebook(browser, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<!doctype html>{hostile_report()._repr_html_()}")
    browser.open(notebook)
    assert browser.run("location.href") == "about:srcdoc"
    assert_names_are_text(browser)
    assert browser.complaints() == []


def test_one_nan_shows_among_1000_sites_and_200_steps(show, tmp_path):
    model = nn.ModuleList(nn.Identity() for _ in range(1000))
    with hx.watch(model, at="output") as mon:
        for step in range(200):
            x = torch.randn(8)
            for place in range(1000) if step == 0 else (0, 700):
                model[place](x * math.nan if (step, place) == (150, 700) else x)
            mon.step()
    page = show(mon.report())
    assert (tmp_path / "run.html").stat().st_size < 5e6
    assert page.texts(NAMES) == ["*", "700"]
    page.click("#rows .group")
    assert len(page.texts("#rows .nested")) == 1000
    assert page.run(FAULT_PIXELS) == [pytest.approx([0.75, 0.7], abs=1 / 200)]


def test_a_mask_of_minus_infinity_is_not_painted_as_a_fault(show):
    report = watched(chain(mask=nn.Identity()), [torch.tensor([1, -math.inf])] * 2, at="output")
    assert show(report).run(FAULT_PIXELS) == []


@pytest.mark.parametrize("options", [{}, {"histogram": False}, {"history": 0}])
def test_every_view_of_odd_values_draws(show, options):
    values = {"nan": [math.nan], "zero": [0], "same": [3, 3], "huge": [1.7e308, -1.7e308, 1e-320]}
    made = {name: torch.tensor(each, dtype=torch.float64) for name, each in values.items()}
    model = chain(**{name: Apply(lambda _, x=x: x) for name, x in made.items()})
    page = show(watched(model, [None, None], channel_dim=0, **options))
    page.run(
        "for (const option of metric.options) { option.selected = true; metric.onchange(); }"
        f"document.querySelectorAll('{NAMES}, th button').forEach(x => x.click())"
    )
    assert sorted(page.texts(NAMES)) == sorted(values)


def test_an_empty_report(show):
    assert "never seen" in show(hx.watch(mlp()).report()).texts("#findings")[0]


def test_a_spike_in_a_deep_model_jumps_out(show, spiked):
    report, losses = spiked
    page = show(report)
    roles = ["layers.*", "layers.*.norm", "layers.*.up", "layers.*.down"]
    assert page.texts("#heat .name") == ["layers.*", "norm", "up", "down", "head"]
    assert page.texts("#depths .name") == roles
    assert page.texts("#detail h2") == ["layers.17.down"]

    band, place = "#heat .lane:nth-child(4)", (30.5 / 40, 17.5 / 20)
    assert page.centres(f"{band} .ring", ".heat") == [pytest.approx(place, abs=0.01)]
    assert page.texts("#heat .lane:is(:nth-child(2), :nth-child(3)) .ring") == []
    rms = report.history("layers.17.down")["rms"].tolist()
    (ratio,) = numbers(page.texts(f"{band} .striking")[0])
    assert ratio == pytest.approx(rms[30] / median(rms), rel=0.1)

    *_, usual, low, high = numbers(page.tip("#depths figure:nth-child(4) .plot", place[1]))
    assert (usual, low, high) == pytest.approx((median(rms), min(rms), max(rms)), rel=0.02)
    loss, rate = (page.tip(f"#curves .lane:nth-child({n}) .plot", place[0]) for n in (2, 3))
    assert numbers(loss) == pytest.approx([30, losses[30]], rel=0.01)
    assert numbers(rate) == pytest.approx([30, 31e-7])
    assert page.centres("#curves .flag", ".flags")[0][0] == pytest.approx(place[0], abs=0.01)

    page.click(f"{band} canvas", down=3.5 / 20)
    assert page.texts("#detail h2") == ["layers.3.down"]


def test_a_spike_shows_while_a_site_is_still_small(show):
    scales = [1e-3] * 6 + [0.2] + [1e-3] * 3 + [1] * 20
    report = watched(chain(layer=nn.Identity()), [torch.full([4], x) for x in scales], at="output")
    assert "\u00d7200 against its usual RMS" in show(report).tip("canvas", 6.5 / 30)


def test_incidents_are_text_and_marks(show, spiked):
    page = show(with_incidents(spiked[0], [5, 20], summary=HOSTILE_NAMES[1]))
    first = f'{HOSTILE_NAMES[1]} in step 5.\n  File "model.py", line 7'
    assert page.texts("#findings pre")[0] == first
    assert page.texts("#findings summary")[:2] == [
        "1 more incident",
        f"{HOSTILE_NAMES[1]} in step 20.",
    ]
    flags = page.centres("#curves .lane:first-child .flag", ".flags")
    assert sorted(x for x, _ in flags) == pytest.approx([5.5 / 40, 20.5 / 40], abs=0.01)
    page.click("#heat canvas")
    assert page.tip("#curves .flag:last-child") == first
    assert page.texts("#detail h2") == ["layers.17.down"]
    assert page.texts("img") == []


def test_thousands_of_incidents_are_counted_and_a_lone_late_one_stays(show, spiked):
    page = show(with_incidents(spiked[0], [*[3] * 3000, 35]))
    assert page.texts("#findings summary")[0] == "3,000 more incidents"
    flags = page.centres("#curves .lane:first-child .flag", ".flags")
    assert len(flags) < 100
    assert max(x for x, _ in flags) == pytest.approx(35.5 / 40, abs=0.01)


def test_two_runs(browser, spiked, tmp_path):
    (report, losses), (other, other_losses) = spiked, deep_run(steps=35)
    path, labels = tmp_path / "both.html", ("<b>a", "b")
    path.write_text(render(report._record, report.findings, other._record, labels))
    browser.open(path)
    assert browser.texts("#runs span") == list(labels)
    loss = browser.tip("#curves .plot", 30.5 / 40)
    assert numbers(loss) == pytest.approx([30, losses[30], other_losses[30]], rel=0.01)
    ours, theirs = (x.history("layers.17.down")["rms"][30] for x in (report, other))
    ratio = numbers(browser.tip("#heat .lane:nth-child(4) .ring"))[-1]
    assert ratio == pytest.approx(float(ours / theirs), rel=0.05)
    assert browser.tip("#heat canvas", 0.99).endswith("b: no data")
    assert browser.complaints() == []


def test_an_expert_that_falls_idle(show):
    """Its history reaches further back than the others', which keep their last 10 steps."""
    page = show(experts_report([[2, 2, 4]] * 10 + [[6, 2, 0]] * 10, history=10))
    assert page.tip("#loads .plot", 0.9) == "expert 2: 25.0%"
    assert page.tip("#loads canvas", 0.99, 0.1) == "expert 0, step 19: 75.0%"
    assert page.tip("#loads canvas", 0.01, 0.9) == "expert 2, step 0: no data"


def test_the_load_behind_a_router_over_a_logged_run(show, tmp_path):
    run, tokens = mixtral_run(tmp_path / "log")
    page = show(run)
    for step, shares in enumerate(tokens / tokens.sum(1, keepdim=True)):
        tips = (page.tip("#loads canvas", (step + 0.5) / 2, (n + 0.5) / 4) for n in range(4))
        assert [numbers(x)[-1] / 100 for x in tips] == pytest.approx(shares.tolist(), abs=1e-3)


def test_how_a_distribution_moves(show, tmp_path):
    page = show(drifting_run(tmp_path / "log"))
    for across, std in ((0.2, 1), (0.8, 5)):
        tip = page.tip("#detail > div:nth-of-type(2) .plot", across)
        assert numbers(tip.split("84%:")[1])[0] == pytest.approx(std, rel=0.05)


def test_a_thinned_log_keeps_its_spike_and_its_scale(show, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_ROWS", 300)
    steps = [torch.full([2], 200.0 if step == 777 else 1) for step in range(2000)]
    watched(chain(layer=nn.Identity()), steps, at="output", log=tmp_path / "log")
    tip = show(hx.open_run(tmp_path / "log")).tip("canvas", 777 / 2000)
    assert "RMS 1 to 200" in tip


def test_a_report_of_the_first_release(show):
    report = hx.open_run(Path(__file__).parent / "stored" / "version1_log_bins.json")
    page = show(report)
    assert page.texts(NAMES) == list(report)
    assert page.texts(".finding button")[0] == report.findings[0].sentence


def test_no_screen_is_too_narrow(show, spiked):
    page = show(with_incidents(spiked[0], [39], summary="long" * 100))
    size = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.call("Emulation.setDeviceMetricsOverride", **size)
    width = page.run("document.documentElement.scrollWidth")
    page.call("Emulation.clearDeviceMetricsOverride")
    assert width <= 360


def test_quantiles_end_with_their_run_under_a_longer_one(browser, tmp_path):
    run = drifting_run(tmp_path / "log")
    longer = watched(chain(layer=nn.Identity()), [torch.ones(2)] * 16, at="output")
    (tmp_path / "both.html").write_text(render(run._record, (), longer._record))
    browser.open(tmp_path / "both.html")
    chart = "#detail > div:nth-of-type(2) .plot"
    assert browser.tip(chart, 7.5 / 16).startswith("steps 4 to 7")
    browser.click(chart, 8.5 / 16)
    assert browser.texts("#tip:not([hidden])") == []
