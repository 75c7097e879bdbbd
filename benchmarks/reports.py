"""Printing the figures of a very deep model, and the page of a very long run."""

import resource
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import pyhookext as hx
from benchmarks.timing import Race, anonymous_bytes, heading, row
from pyhookext.log.reading import MOST_ROWS
from pyhookext.log.thinning import thinned
from pyhookext.record.record import Record, Window
from pyhookext.record.rows import SiteRows
from tests.reports.browser import Browser

LAYERS, WIDTH = 5000, 16
PAGE_SITES, PAGE_STEPS = 600, 100_000


class Deep:
    def __init__(self, layers: int, steps: int = 0) -> None:
        """Watched, if it takes any `steps`."""
        pairs = ((nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(layers // 2))
        self.model = nn.Sequential(*(layer for pair in pairs for layer in pair))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.step()
        before = anonymous_bytes()
        if steps:
            self.monitor = hx.watch(self.model, optimizer=self.optimizer)
        for _ in range(steps):
            self.step()
        self.monitor_bytes = anonymous_bytes() - before

    def step(self, _: object = None) -> None:
        self.optimizer.zero_grad()
        self.model(torch.randn(8, WIDTH))[:, 0].square().mean().backward()
        self.optimizer.step()

    def print(self, _: object = None) -> str:
        return str(self.monitor.report())


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def long_run() -> Record:
    """A short run's steps, drawn again and again and thinned as a long log's are."""
    short = Deep(PAGE_SITES // 2, steps=100).monitor.report()._record
    history, sites, chunk = short.history, len(short.sites), 1000
    starts, lengths = history.ends - history.lengths, torch.full([sites], chunk)

    def chunks() -> Iterator[SiteRows]:
        for first in range(0, PAGE_STEPS, chunk):
            rows = starts[:, None] + (torch.rand(sites, chunk) * history.lengths[:, None]).long()
            steps = torch.arange(first, first + chunk).repeat(sites)
            yield SiteRows(lengths, steps, history.values[rows.flatten()])

    width = PAGE_STEPS // (MOST_ROWS // 3 // sites)
    windows = (Window(x, x + 4999, short.histograms) for x in range(0, PAGE_STEPS, 5000))
    return replace(
        short,
        run=short.run._replace(steps=PAGE_STEPS),
        history=thinned(chunks(), sites, width, PAGE_STEPS - 200),
        windows=tuple(windows),
    )


def page(folder: Path) -> None:
    report, path = hx.Report(long_run(), findings=()), folder / "run.html"
    heading(f"The page for {PAGE_SITES} sites and {PAGE_STEPS:,} steps")
    saving = Race({"save": lambda _: report.save(path)}, int, rounds=3, warm_up=0)
    row("size", path.stat().st_size / 1e6, "MB", at_most=10)
    row("time to draw and save it", saving.seconds("save"), "s")
    if shutil.which("chromium"):
        browser = Browser(folder / "profile")
        opening = Race({"open": lambda _: browser.open(path)}, int, rounds=3, warm_up=0)
        browser.close()
        row("time until Chromium has loaded it", opening.seconds("open"), "s")


def printing() -> None:
    Deep(2, steps=2).print()
    deep = Deep(LAYERS, steps=20)
    before = peak_bytes()
    deep.print()
    heading(f"str(mon.report()) for {LAYERS:,} layers with gradients, after 20 steps")
    peak = 1 + (peak_bytes() - before) / deep.monitor_bytes
    row("peak memory over the monitor's own", peak, at_most=1.2)

    runners = {
        "deep": deep.print,
        "step": Deep(LAYERS).step,
        "shallow": Deep(LAYERS // 10, steps=20).print,
        "long": Deep(LAYERS // 10, steps=200).print,
    }
    race = Race(runners, int, rounds=5, warm_up=1)
    row("time", race.seconds("deep"), "s")
    row("in bare training steps", race.ratio("deep", "step"), at_most=20)
    row("over a tenth of the sites", race.ratio("deep", "shallow"), at_most=12)
    row("for that tenth, ten times the steps", race.ratio("long", "shallow"), at_most=12)


def main() -> None:
    printing()
    with tempfile.TemporaryDirectory() as folder:
        page(Path(folder))


if __name__ == "__main__":
    main()
