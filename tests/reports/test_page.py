"""The page in a real browser."""

import math

import pytest
import torch
from torch import nn

import pyhookext as hx
from examples import demo
from tests.reports.browser import Browser
from tests.reports.making import HOSTILE_NAMES, chain, hostile_report, small_report, watched
from tests.support import Apply, mlp, need_tool

pytestmark = pytest.mark.slow
NAMES = "#rows button"
FAULT_PIXELS = """{
  const {width, height} = canvas = document.querySelector("canvas");
  const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
  [...Array(width * height).keys()]
    .filter((i) => data[4 * i] > 230 && data[4 * i + 1] < 60)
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


def test_the_demo_names_its_fault(browser, tmp_path, capsys):
    demo.main(tmp_path / "demo.html")
    assert "The first NaN was in the output of 'block3.act'" in capsys.readouterr().out
    browser.open(tmp_path / "demo.html")
    assert "'block3.act' is where non-finite values began" in browser.texts(".finding button")[0]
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
