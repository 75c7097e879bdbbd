"""The Python in these pages must run as it is written."""

import re

import pytest

from tests.support import ROOT, python

# The example of cuda.md needs a GPU.
PAGES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name != "cuda.md"
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})


def words(text):
    """Without the figures and histograms, whose last digits depend on the processor."""
    return " ".join(re.sub(r"-?\d[\d.,e-]*|[▁-█]", " ", text).split())


@pytest.mark.slow
def test_the_readme_shows_what_its_examples_print(tmp_path):
    readme = (ROOT / "README.md").read_text()
    of_command, *of_python = re.findall(r"```text\n(.*?)```", readme, re.DOTALL)
    command, _, shown = of_command.partition("\n")
    assert command == "$ pyhookext run examples/train.py"
    printed = python(
        "-m", "pyhookext", "run", "--out", tmp_path / "run", "examples/train.py"
    ).stderr
    for line in shown.replace("...", "").splitlines():
        assert line.strip() in printed.replace(f"{ROOT}/", "")

    source = "\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    printed = words(python("-c", source, cwd=tmp_path).stdout)
    for part in "...".join(of_python).split("..."):
        assert words(part) in printed


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, (page.name, anchor)
