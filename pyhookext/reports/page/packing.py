"""Compact forms of numbers and words, which data.js reads back."""

import base64
import struct
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

# Of a float32 in base64.
FLOAT_BYTES = 16 / 3


def floats(values: Tensor) -> str:
    limit = torch.finfo(torch.float32).max
    return _packed("f", values.clamp(-limit, limit))


def doubles(values: Tensor) -> str:
    return _packed("d", values)


def shares(values: Tensor) -> str:
    """Their square roots in 16 bits, rounded up so that none vanishes."""
    return _packed("H", (values.nan_to_num(0).clamp(0, 1).sqrt() * 0xFFFF).ceil().long())


def coded(words: Iterable[Hashable]) -> dict[str, Any]:
    """Each distinct word once, and a number for each use."""
    codes: dict[Hashable, int] = {}
    uses = [codes.setdefault(word, len(codes)) for word in words]
    return {"words": list(codes), "uses": uses}


def _packed(code: str, values: Tensor) -> str:
    data = struct.pack(f"<{values.numel()}{code}", *values.flatten().tolist())
    return base64.b64encode(data).decode()
