"""Choose int8 ranges for distilgpt2's activations, by min/max and by a quantile, and compare."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import pyhookext as hx

MODEL = "distilbert/distilgpt2"
QUANTILE = 0.9999
CALIBRATION = [
    "The night train stops twice before the border, and both times somebody knocks on the door to "
    "ask for tickets. By morning the fields have turned into hills and the coffee has run out.",
    "A heat pump does not make warmth but moves it, which is why it can deliver three times the "
    "energy that it draws. It works best in a house whose radiators are large and only lukewarm.",
    "When the library flooded, volunteers carried the oldest books to a frozen food warehouse. Ice "
    "stops mould from growing, and the pages could be dried one by one over the next two years.",
    "Our team lost the first four matches of the season. Then the goalkeeper broke her wrist, her "
    "younger sister took over, and we did not let in another goal until the middle of November.",
]
HELD_OUT = [
    "Bees that have found flowers tell the others by dancing on the comb. The angle of the dance "
    "gives the direction, and its length gives the distance.",
    "The council wanted to close the footbridge, but so many people came to the meeting that it "
    "had to be held in the school gym.",
]


def through_int8(x: Tensor, limit: float) -> Tensor:
    step = limit / 127
    return (x / step).round().clamp(-127, 127) * step


def main(folder: Path) -> dict[str, dict[str, tuple[float, float]]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = AutoModel.from_pretrained(MODEL)
    calibration, held_out = (
        hx.collect(
            model,
            [tokenizer(texts, padding=True, return_tensors="pt")],
            "h.*.mlp.c_proj",
            to=folder / name,
            at="input",
            mask="attention_mask",
        )
        for name, texts in (("calibration", CALIBRATION), ("held_out", HELD_OUT))
    )

    print(f"{'input of':<16} {'range by':<10} {'limit':>7} {'mean error':>11} {'rms error':>10}")
    errors: dict[str, dict[str, tuple[float, float]]] = {}
    for name, rows in held_out.items():
        stats, x = calibration.stats(name), rows[:]
        limits = {"min/max": stats.absmax, "quantile": stats.abs_quantile(QUANTILE)}
        for rule, limit in limits.items():
            error = hx.stats(torch.abs(through_int8(x, limit) - x))
            errors.setdefault(name, {})[rule] = error.mean, error.rms
            print(f"{name:<16} {rule:<10} {limit:>7.2f} {error.mean:>11.4f} {error.rms:>10.4f}")
    print(
        "\nThe quantile gives most values a finer step, and clips the rare large ones. "
        "The mean error shows the gain, and the rms error the price."
    )
    return errors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
