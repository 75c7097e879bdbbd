"""Train a small classifier on two spirals under `hx.watch`, and print what each layer saw."""

import math

import torch
from torch import Tensor, nn

import pyhookext as hx


def spirals(n: int) -> tuple[Tensor, Tensor]:
    labels, radius = torch.randint(2, (n,)), torch.rand(n)
    angle = 2 * math.pi * radius + math.pi * labels
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return points + 0.02 * torch.randn(n, 2), labels


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with hx.watch(model) as mon:
        for _ in range(300):
            points, labels = spirals(256)
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"Final loss {loss.item():.3f}, on the {hx.backend()} kernels.\n")
    print(mon.report())


if __name__ == "__main__":
    main()
