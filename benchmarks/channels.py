"""`hx.stats` per channel, and with a mask."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.baselines import same_moments
from benchmarks.statistics import read_stats
from benchmarks.timing import Race, heading, row

TOKENS = (32, 512, 1024)


def per_channel(label: str, shape: tuple[int, ...], dim: int) -> None:
    others = [each for each in range(len(shape)) if each != dim]
    runners: dict[str, Callable[[Tensor], object]] = {
        "channels": functools.partial(read_stats, channel_dim=dim),
        "whole": read_stats,
        "channels, bare": functools.partial(read_stats, channel_dim=dim, histogram=False),
        "whole, bare": functools.partial(read_stats, histogram=False),
        "torch": functools.partial(same_moments, dims=others),
    }
    race = Race(runners, lambda: torch.randn(shape), rounds=11)
    heading(f"Per-channel figures, {label} {'x'.join(map(str, shape))}")
    row("speed-up over the same by torch ops", race.ratio("torch", "channels"), at_least=10)
    row("time over the whole-tensor pass", race.ratio("channels", "whole"), at_most=2)
    row("the same, no histogram", race.ratio("channels, bare", "whole, bare"), at_most=2)


def masked(dim: int | None) -> None:
    batch, tokens, _ = TOKENS
    masks = {
        "that keeps everything": torch.ones(batch, tokens, dtype=torch.bool),
        "of padding, 0 to 20%": torch.arange(tokens) < tokens * (1 - torch.rand(batch, 1) / 5),
        "that drops 10% of tokens at random": torch.rand(batch, tokens) > 0.1,
    }
    runners = {
        label: functools.partial(read_stats, channel_dim=dim, mask=mask)
        for label, mask in {**masks, "none": None}.items()
    }
    race = Race(runners, lambda: torch.randn(TOKENS))
    heading(f"Time over no mask, {'whole tensor' if dim is None else 'per channel'}")
    for label in masks:
        row(f"a mask {label}", race.ratio(label, "none"), at_most=1.1)


if __name__ == "__main__":
    per_channel("NCHW", (64, 64, 64, 64), 1)
    per_channel("batch-token-channel", TOKENS, 2)
    masked(None)
    masked(2)
