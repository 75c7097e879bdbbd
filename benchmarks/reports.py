"""Reading and printing the figures of a very deep model."""

import resource

import torch
from torch import nn

import pyhookext as hx
from benchmarks.timing import Race, anonymous_bytes, heading, row

LAYERS, WIDTH = 5000, 16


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


def main() -> None:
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


if __name__ == "__main__":
    main()
