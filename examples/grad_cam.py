"""Grad-CAM on the pretrained ResNet-50: where in a picture the model found its answer.

python examples/grad_cam.py [PICTURE]
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from transformers import ResNetForImageClassification

import pyhookext as hx

MODEL, LAYER = "microsoft/resnet-50", "resnet.encoder.stages.3"
SHADES = " .:-=+*#%@"


def chessboard_in_a_corner() -> Image.Image:
    picture = Image.new("RGB", (224, 224), "gray")
    for row in range(8):
        for column in range(8):
            x, y = 120 + 12 * column, 120 + 12 * row
            colour = "black" if (row + column) % 2 else "white"
            ImageDraw.Draw(picture).rectangle((x, y, x + 11, y + 11), colour)
    return picture


def as_batch(picture: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.array(ImageOps.fit(picture.convert("RGB"), (224, 224)))) / 255
    normalised = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    return normalised.permute(2, 0, 1)[None]


def grad_cam(model: ResNetForImageClassification, batch: Tensor) -> tuple[int, Tensor]:
    """The predicted class, and a coarse map of the evidence for it."""
    with hx.capture(model, LAYER, at=("output", "grad_output")) as acts:
        score, label = model(batch).logits[0].max(0)
        score.backward()
    weights = acts.at("grad_output")[LAYER].mean((2, 3), keepdim=True)
    return int(label), (weights * acts[LAYER]).sum(1)[0].relu()


def main(arguments: list[str]) -> None:
    model = ResNetForImageClassification.from_pretrained(MODEL).eval()
    picture = Image.open(arguments[0]) if arguments else chessboard_in_a_corner()
    label, evidence = grad_cam(model, as_batch(picture))
    print(f"The model sees: {dict(model.config.id2label or {})[label]}")
    for row in (evidence / evidence.max().clamp(min=1e-12) * (len(SHADES) - 1)).round().long():
        print("|" + "".join(SHADES[level] * 3 for level in row) + "|")


if __name__ == "__main__":
    main(sys.argv[1:])
