"""A block that returns its own middle feature, and stays right under DataParallel."""

import torch
from torch import Tensor, nn

import pyhookext as hx


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.act = nn.LeakyReLU(0.1, inplace=True)
        self.acts = hx.capture(self, "norm", keep_graph=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = self.act(self.norm(self.conv(x)))
        # This replica's own, as it was before the in-place activation.
        return output, self.acts.local("norm")


def main() -> None:
    device = hx.resolve_device("auto")
    block = Block().to(device)
    output, middle = nn.DataParallel(block)(torch.randn(10, 3, 16, 16, device=device))
    print(f"Replicas: {len(block.acts.shards('norm'))}")
    print(f"Before the activation: {tuple(middle.shape)}, lowest value {middle.min():.2f}")
    print(f"After it:              {tuple(output.shape)}, lowest value {output.min():.2f}")


if __name__ == "__main__":
    main()
