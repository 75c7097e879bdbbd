"""Print what goes into and out of one layer of a LeNet, forwards and backwards."""

from collections import OrderedDict

import torch
from torch import nn

import pyhookext as hx

AT = ("input", "output", "grad_output", "grad_input")


def lenet() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 6, 5),
        pool1=nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        conv2=nn.Conv2d(6, 16, 5),
        pool2=nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        head=nn.Sequential(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 10)),
    )
    return nn.Sequential(layers)


def main() -> None:
    model = lenet()
    images, labels = torch.randn(4, 1, 32, 32), torch.randint(10, (4,))
    with hx.capture(model, "conv2", at=AT) as acts:
        nn.functional.cross_entropy(model(images), labels).backward()
    for at in AT:
        tensor = acts.at(at)["conv2"]
        print(f"{at:<12} {tuple(tensor.shape)!s:<16} {hx.stats(tensor)}")


if __name__ == "__main__":
    main()
