"""Run real text through the pretrained distilgpt2, and print every layer's statistics."""

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyhookext as hx

MODEL = "distilbert/distilgpt2"
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six. He trimmed the wick, wound the "
    "clockwork and wrote down the wind, although no ship had passed that way in eleven years."
)


def load() -> tuple[nn.Module, Tensor]:
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(MODEL).eval(), tokens


def main() -> None:
    model, tokens = load()
    with hx.watch(model, at="output") as mon, torch.no_grad():
        model(tokens)
    print(mon.report())

    name = max(mon, key=lambda name: mon[name].absmax)
    print(
        f"\nThe largest activation is {mon[name].absmax:.0f}, in {name}, "
        f"where 99% of the magnitudes are under {mon[name].abs_quantile(0.99):.2f}."
    )


if __name__ == "__main__":
    main()
