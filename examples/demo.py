"""Train a classifier with a planted fault, and let the monitor name the line and the sample.

One layer takes the logarithm of a number that it assumes to be positive. That holds at the start,
and stops holding once training has moved the weights.
"""

import math
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn

import pyhookext as hx


class Compress(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.log1p(x / 4)  # The fault: NaN below -4.


def spirals(n: int) -> tuple[Tensor, Tensor]:
    labels, radius = torch.randint(2, (n,)), torch.rand(n)
    angle = 3 * math.pi * radius + math.pi * labels
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return points + 0.02 * torch.randn(n, 2), labels


def classifier(width: int = 64) -> nn.Module:
    def block(inputs: int, activation: nn.Module) -> nn.Module:
        return nn.Sequential(OrderedDict(fc=nn.Linear(inputs, width), act=activation))

    return nn.Sequential(
        OrderedDict(
            stem=block(2, nn.ReLU()),
            block1=block(width, nn.ReLU()),
            block2=block(width, nn.GELU()),
            block3=block(width, Compress()),
            block4=block(width, nn.ReLU()),
            head=nn.Linear(width, 2),
        )
    )


def main(page: Path) -> None:
    torch.manual_seed(0)
    model = classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    with hx.watch(model, optimizer=optimizer, channel_dim="auto", explain=True) as mon:
        for step in range(2000):
            points, labels = spirals(256)
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 25 == 0 or loss.isnan():
                print(f"step {step:4}  loss {loss.item():.3f}")
            if loss.isnan():
                break

    report = mon.report()
    report.save(page)
    print(f"\n{report}\n\nOpen {page.resolve()} for the heat map and the histograms.\n")
    print(mon.incidents[-1])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo.html"))
