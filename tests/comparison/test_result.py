"""A result printed, asserted, saved as JSON, and as a page in a real browser."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.comparison.making import transpose, twins
from tests.reports.browser import Browser
from tests.support import need_tool

MARKUP = "</script><img src=x onerror=alert(1)>\x1b[2J"


def faulty(**options):
    reference, candidate, x = twins()
    transpose(candidate.blocks[1].up)
    return hx.compare(reference, candidate, x, **options)


def with_markup_and_nan():
    models = [nn.Sequential(), nn.Sequential()]
    for model in models:
        torch.manual_seed(0)
        model.add_module(MARKUP, nn.Linear(16, 16))
    models[1][0].bias.data[0] = torch.nan
    return hx.compare(*models, torch.randn(8, 16))


def test_the_printed_verdict_is_short_and_is_the_assertion():
    result = faulty()
    lines = str(result).splitlines()
    assert lines[0] == "Different: the candidate first goes wrong in 'blocks.1.up'."
    assert len(lines) < 10
    with pytest.raises(AssertionError) as raised:
        result.assert_same()
    assert str(raised.value) == str(result)


def test_many_faults_are_printed_in_few_lines():
    reference, candidate, x = twins(20)
    for block in candidate.blocks:
        transpose(block.up)
    result = hx.compare(reference, candidate, x)
    assert result.culprits == [f"blocks.{n}.up" for n in range(20)]
    assert len(str(result).splitlines()) < 25


def test_a_name_cannot_steer_the_terminal():
    assert "\x1b" not in str(with_markup_and_nan())


def test_json_has_every_field_of_version_1(tmp_path):
    def fields(value):
        if isinstance(value, dict):
            return {name: fields(each) for name, each in value.items()}
        return [fields(each) for each in value[:1]] if isinstance(value, list) else type(value)

    result = faulty()
    result.save(tmp_path / "new" / "diff.json")
    saved = json.loads((tmp_path / "new" / "diff.json").read_text())
    stored = json.loads((Path(__file__).parent / "version1.json").read_text())
    assert fields(saved) == fields(stored)
    assert (saved["version"], saved["same"], saved["culprit"]) == (1, False, "blocks.1.up")
    assert [each["error"] for each in saved["rows"]] == [each.error for each in result.rows]


def test_json_has_no_infinity(tmp_path):
    with_markup_and_nan().save(tmp_path / "diff.json")
    saved = json.loads((tmp_path / "diff.json").read_text(), parse_constant=pytest.fail)
    assert saved["faults"][0]["row"]["error"] is None


def test_another_ending_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        faulty().save(tmp_path / "diff.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_page(tmp_path):
    need_tool("chromium")
    browser, result = Browser(tmp_path / "profile"), faulty()

    def show(result):
        result.save(tmp_path / "diff.html")
        browser.open(tmp_path / "diff.html")

    try:
        show(result)
        assert "Its weight is transposed." in browser.texts(".culprit p")
        assert browser.texts("#rows td:first-child") == [x.candidate for x in result.rows]
        (_, wrong), (_, sound) = browser.centres("#chart .wrong, #chart .dot", "svg")[::-1]
        assert wrong < sound
        browser.click("#only-wrong")
        assert browser.texts("#rows td:first-child") == ["blocks.1.up"]
        assert not browser.complaints()

        show(with_markup_and_nan())
        assert browser.texts(".culprit button")[0].startswith("</script><img")
        assert not browser.texts("img")
        assert not browser.complaints()

        show(hx.compare(*twins(), backward=True))
        assert "backward →" in browser.texts("#chart text")
        assert not browser.complaints()
    finally:
        browser.close()
