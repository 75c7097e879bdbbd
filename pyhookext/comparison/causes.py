"""What the weights and settings of two paired modules show of why they differ."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.comparison.layouts import Layout
from pyhookext.comparison.model_runner import ModelRunner
from pyhookext.comparison.precision import dtype_name, precision_of
from pyhookext.comparison.weights import fingerprint, own_weights
from pyhookext.kernels.difference import difference

_PLAIN = bool, int, float, str, type(None)
_SYNONYMS = {"variance_epsilon": "eps", "epsilon": "eps"}
# These have no bearing on a result, or differ between a fused layer and its parts.
_IGNORED = {"training", "inplace", "in_features", "out_features", "momentum", "name_or_path"}


def settings(ours: nn.Module, theirs: nn.Module) -> dict[str, str]:
    """A sentence for each plain attribute that differs."""
    a, b = _settings(ours), _settings(theirs)
    differing = (name for name in a if name in b and a[name] != b[name])
    return {x: f"Its {x} is {a[x]!r}, and the reference's is {b[x]!r}." for x in differing}


def other_eps(ours: nn.Module, theirs: nn.Module) -> str | None:
    has_eps = any(name in vars(ours) for name in ("eps", *_SYNONYMS))
    return settings(ours, theirs).get("eps") if has_eps else None


def other_type(ours: nn.Module, theirs: nn.Module) -> Iterator[str]:
    """Layers with weights are often of other types by design."""
    a, b = (type(each).__name__ for each in (ours, theirs))
    if a != b and not (own_weights(ours) and own_weights(theirs)):
        yield f"It is {a}, and the reference's is {b}."


def _settings(module: nn.Module) -> dict[str, Any]:
    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if type(value) is tuple else isinstance(value, _PLAIN)

    public = ((x, y) for x, y in vars(module).items() if x[0] != "_" and x not in _IGNORED)
    return {_SYNONYMS.get(name, name): value for name, value in public if is_plain(value)}


def mode(ours: nn.Module, theirs: nn.Module | None) -> Iterator[str]:
    if _depends_on_mode(ours) and ours.training != (theirs is not None and theirs.training):
        yield (
            "It is in train mode. Call eval() on the candidate."
            if ours.training
            else "It is in eval mode, and the reference's is in train mode."
        )


def _depends_on_mode(module: nn.Module) -> bool:
    words = " ".join([type(module).__name__, *vars(module)]).lower()
    return "drop" in words or "track_running_stats" in words


class Weights:
    """Explains a difference between weights by the other weights of the reference."""

    def __init__(self, reference: ModelRunner, dtype: torch.dtype) -> None:
        self._reference, self._dtype = reference, dtype

    def differences(
        self, ours: nn.Module, theirs: nn.Module, layouts: tuple[Layout, Layout]
    ) -> Iterator[str]:
        a, b = _as_linear(ours, layouts[0]), _as_linear(theirs, layouts[1])
        if a and "bias" in b and "bias" not in a and b["bias"].any():
            yield "It has no bias, and the reference's has one."
        if b and "bias" in a and "bias" not in b and a["bias"].any():
            yield "It has a bias, and the reference's has none."
        for name in (x for x in a if x in b and a[x].shape == b[x].shape and a[x].numel()):
            if found := self._difference(a[name], b[name].to(a[name].device)):
                yield f"Its {name} {found}."

    def _difference(self, ours: Tensor, theirs: Tensor) -> str | None:
        if _equal(ours, theirs):
            return None
        if not ours.isfinite().all():
            return "holds NaN or infinity"
        for dtype in (torch.bfloat16, torch.float16):
            if _equal(ours, theirs.to(dtype).to(theirs.dtype)):
                return f"is the reference's rounded to the dtype {dtype_name(dtype)}"
        if ours.dim() > 1 and len(ours) == ours.shape[1] and _equal(ours.transpose(0, 1), theirs):
            return "is transposed"
        if ours.amin() == ours.amax():
            return f"is {float(ours.amin()):.4g} throughout, as if it was never loaded"
        known = fingerprint(ours, self._dtype)
        if known == fingerprint(theirs, self._dtype):
            return "has the reference's numbers in another order"
        if known in self._names:
            return f"is the reference's {self._names[known]!r}"
        found = difference(ours, theirs)
        if abs(found.correlation) < 0.2 and ours.numel() >= 64:
            return (
                "is unrelated to the reference's, as if it was never loaded or is another layer's"
            )
        return f"differs from the reference's by up to {found.max_difference:.3g}"

    @functools.cached_property
    def _names(self) -> dict[tuple[int, int], str]:
        return {
            fingerprint(weight, self._dtype): f"{module}.{name}".lstrip(".")
            for module, each in self._reference.modules.items()
            for name, weight in own_weights(each).items()
        }


def _as_linear(module: nn.Module, layout: Layout) -> dict[str, Tensor]:
    """With the outputs first, and only those of the paired slice."""
    weights = own_weights(module)
    if type(module).__name__ == "Conv1D" and "weight" in weights:  # GPT-2's is no convolution.
        weights["weight"] = weights["weight"].T
    if layout.length:
        rows = slice(layout.start, layout.start + layout.length)
        return {name: each[rows] for name, each in weights.items() if each.dim()}
    return weights


def _equal(a: Tensor, b: Tensor) -> bool:
    coarser = max(a.dtype, b.dtype, key=precision_of)
    return torch.equal(a.to(coarser), b.to(coarser))
