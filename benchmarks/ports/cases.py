"""A family makes a reference, a candidate that equals it, and an input. A case plants a bug."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

import pyhookext as hx

M = TypeVar("M", bound=nn.Module)
Models = tuple[nn.Module, nn.Module, Any]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PRECISIONS = (*DTYPES, "autocast")


class Bug(NamedTuple):
    """`plant` changes the candidate's `module`. `blamed` are the culprits, if not that module."""

    module: str
    plant: Callable[[Any], object]
    blamed: tuple[str, ...] = ()
    # 16 bits hide it, unless the comparison is promoted.
    subtle: bool = False


@dataclass
class Family:
    name: str
    make: Callable[[], Models]
    bugs: Mapping[str, Bug] = field(default_factory=dict)
    precisions: tuple[str, ...] = PRECISIONS

    def models(self, bug: str | None = None, precision: str = "float32", seed: int = 0) -> Models:
        torch.manual_seed(seed)
        reference, candidate, x = self.make()
        reference.eval()
        candidate.eval()
        if bug:
            self.bugs[bug].plant(candidate.get_submodule(self.bugs[bug].module))
        if precision == "autocast":
            autocast = torch.autocast("cpu", torch.bfloat16)
            candidate.forward = autocast(candidate.forward)
        elif precision == "int8":
            quantisable = {nn.Linear, nn.LSTM}
            torch.ao.quantization.quantize_dynamic(candidate, quantisable, inplace=True)
        else:
            candidate.to(DTYPES[precision])
        return reference, candidate, x

    def cases(self) -> Iterator[tuple[str | None, str]]:
        yield from ((None, each) for each in self.precisions)
        yield from ((bug, each) for bug in self.bugs for each in ("float32", "bfloat16"))

    def compare(self, bug: str | None, precision: str, seed: int) -> hx.Comparison:
        promote = bug is not None and self.bugs[bug].subtle and precision != "float32"
        return hx.compare(*self.models(bug, precision, seed), promote=promote)

    def culprits(self, bug: str | None) -> list[str]:
        return list(self.bugs[bug].blamed or [self.bugs[bug].module]) if bug else []


def setting(**values: object) -> Callable[[nn.Module], None]:
    def plant(module: nn.Module) -> None:
        for name, value in values.items():
            getattr(module, name)
            setattr(module, name, value)

    return plant


def transpose(layer: Any) -> None:
    layer.weight.data = layer.weight.data.T.contiguous()


def swap(a: str, b: str) -> Callable[[Any], None]:
    def plant(module: Any) -> None:
        x, y = getattr(module, a), getattr(module, b)
        x.weight, y.weight = y.weight, x.weight

    return plant


def like_trained(model: M) -> M:
    """Zero biases, norms of one and flat attention would hide bugs."""
    for name, weight in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        if weight.dim() == 1:
            nn.init.normal_(weight, "bias" not in name, 0.1)
        elif isinstance(layer, nn.Embedding):
            nn.init.normal_(weight, 0, 0.3)
        else:
            inputs = weight[0].numel() if weight.dim() == 4 else weight.shape[-1]
            is_transposed = type(layer).__name__ == "Conv1D"
            nn.init.normal_(weight, 0, (len(weight) if is_transposed else inputs) ** -0.5)
    return model
