"""Tensors are found in whatever a layer takes or returns."""

import dataclasses

import torch
from torch import nn

from tests.support import Apply


def test_every_tensor_in_every_container(observe):
    from transformers.modeling_outputs import BaseModelOutput

    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    a, b, c = torch.randn(3, 2)
    for output, suffixes in [
        ((a, None, b, [c]), [":2", ":3.0"]),
        ({"n": 1, "x": a, "y": b, "z": {"deep": c}}, [":y", ":z.deep"]),
        (BaseModelOutput(a, attentions=(b, c)), [":attentions.0", ":attentions.1"]),
        (Pair(a, (b, c)), [":right.0", ":right.1"]),
    ]:
        model = nn.ModuleDict({"m": Apply(lambda output=output, **_: output)})
        with observe(model, "m", ("input", "output")) as seen:
            model.m(flag=True, first=c, second=a)
        for suffix, tensor in zip(["", *suffixes], (a, b, c), strict=True):
            seen.check("m" + suffix, "output", tensor)
        seen.check("m", "input", c)
        seen.check("m:second", "input", a)
