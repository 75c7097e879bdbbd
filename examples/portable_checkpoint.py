"""Load what a wrapped training run saved into a plain model, and save it again for anyone."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

import pyhookext as hx


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def train_and_save(path: Path) -> nn.Module:
    """The usual way. The keys get `module.`, and `torch.load` refuses the Namespace."""
    model = hx.move(nn.DataParallel(build()), "auto")
    optimizer = torch.optim.Adam(model.parameters())
    model(hx.move(torch.randn(32, 8), "auto")).square().mean().backward()
    optimizer.step()
    state = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**state, "epoch": 1, "args": argparse.Namespace(lr=1e-3)}, path)
    return model


def main(folder: Path) -> None:
    trained = train_and_save(folder / "run.pth.tar")
    print(hx.read_checkpoint(folder / "run.pth.tar"), end="\n\n")

    model = build()
    optimizer = torch.optim.Adam(model.parameters())
    report = hx.load_checkpoint(model, folder / "run.pth.tar", optimizer=optimizer)
    print(report, f"Resuming after epoch {report.extras['epoch']}.", sep="\n", end="\n\n")
    print(hx.placement(model, optimizer), end="\n\n")

    hx.save_checkpoint(model, folder / "clean.pt")
    clean = torch.load(folder / "clean.pt", weights_only=True)
    torch.testing.assert_close(clean, hx.move(hx.unwrap(trained).state_dict(), "cpu"))
    print("Plain torch.load opens clean.pt, and finds the trained weights.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
