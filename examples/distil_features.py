"""Teach a small network the hidden features of a large one. Neither model is changed for it."""

import torch
from torch import nn

import pyhookext as hx


def network(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(16, width), nn.ReLU(True), nn.Linear(width, 32), nn.ReLU(True), nn.Linear(32, 4)
    )


def distil(steps: int) -> list[float]:
    """The loss on the features, step by step."""
    teacher, student = network(256).eval(), network(48)
    optimizer = torch.optim.Adam(student.parameters(), lr=3e-3)
    losses = []
    with hx.capture(teacher, "2") as taught, hx.capture(student, "2", keep_graph=True) as learnt:
        for _ in range(steps):
            x = torch.randn(128, 16)
            with torch.no_grad():
                target = teacher(x)
            output_loss = nn.functional.mse_loss(student(x), target)
            feature_loss = nn.functional.mse_loss(learnt["2"], taught["2"])
            optimizer.zero_grad()
            (output_loss + feature_loss).backward()
            optimizer.step()
            losses.append(feature_loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    history = distil(300)
    print(f"The loss on the features fell from {history[0]:.4f} to {history[-1]:.4f}.")
