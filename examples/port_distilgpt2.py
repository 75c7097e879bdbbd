"""Port the pretrained distilgpt2 to another layout, find the mistake in the port, and mend it."""

import re

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyhookext as hx

MODEL = "distilbert/distilgpt2"
TEXT = "The lighthouse keeper climbed the stairs every evening at six, and trimmed the wick."
WIDTH, HEADS = 768, 12
NAMES = {
    r"^transformer\.": "",
    r"^wte": "tokens",
    r"^wpe": "positions",
    r"^h\.": "blocks.",
    r"ln_f": "norm",
    r"ln_(\d)": r"norm\1",
    r"attn\.c_proj": "attention.out",
    r"attn\.c_attn": "attention.qkv",
    r"mlp\.c_fc": "mlp.0",
    r"mlp\.c_proj": "mlp.2",
}


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = (
            nn.LayerNorm(WIDTH),
            Attention(),
            nn.LayerNorm(WIDTH),
        )
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


class Port(nn.Module):
    """It has nn.Linear for GPT-2's Conv1D, and separate q, k and v."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50257, WIDTH), nn.Embedding(1024, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(6)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        return nn.functional.linear(self.norm(self.blocks(x)), self.tokens.weight)


def renamed(key: str) -> str:
    for pattern, replacement in NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def split(key: str, tensor: Tensor) -> dict[str, Tensor] | Tensor | None:
    if key.endswith(".attn.bias"):  # The causal mask.
        return None
    if "qkv" not in key:
        return tensor
    return {key.replace("qkv", x): part for x, part in zip("qkv", tensor.chunk(3), strict=True)}


def first_try(key: str, tensor: Tensor) -> dict[str, Tensor] | Tensor | None:
    """Transposes the weights whose shapes did not fit. The square ones did."""
    is_matrix = key.startswith("blocks") and tensor.dim() == 2
    return split(key, tensor.T if is_matrix and tensor.shape != (WIDTH, WIDTH) else tensor)


def mended(key: str, tensor: Tensor) -> dict[str, Tensor] | Tensor | None:
    return split(key, tensor.T if key.startswith("blocks") and tensor.dim() == 2 else tensor)


def main() -> None:
    original, port = AutoModelForCausalLM.from_pretrained(MODEL).eval(), Port().eval()
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    for transform in (first_try, mended):
        print(hx.load_checkpoint(port, checkpoint, rename=renamed, transform=transform))
        print(hx.compare(original, port, ids), end="\n\n")


if __name__ == "__main__":
    main()
