"""Follows a run op by op: what each tensor is computed from, and what it overwrites."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from pyhookext.comparison.precision import (
    EXACT,
    FLOAT16,
    FLOAT32,
    INT8,
    TF32,
    Precision,
    precision_of,
)
from pyhookext.comparison.trace import Key, Trace, Value, comparable
from pyhookext.torch_internals import has_own_dispatch
from pyhookext.torch_internals.modes import EagerDispatchMode
from pyhookext.torch_internals.tracing import op_name, written_arguments

# Copies of what storages held before a run wrote to them, by the storage's id.
Overwritten = dict[int, tuple[UntypedStorage, UntypedStorage]]

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "linear", "matmul", "grouped_mm")
_DRAWS = ("bernoulli", "native_dropout", "rand", "normal", "uniform", "multinomial", "exponential")
_CUDNN_PRODUCTS = ("convolution", "cudnn_rnn", "mkldnn_rnn_layer")


@dataclass
class _Contents:
    """What a storage holds since it was last written. Views share it."""

    writer: str
    sources: frozenset[Key] = frozenset()
    precision: Precision = EXACT
    made_by_run: bool = False
    # The first value that was seen of each view.
    seen: dict[tuple[Any, ...], Key] = field(default_factory=dict)


class Dataflow(EagerDispatchMode):
    def __init__(self, overwritten: Overwritten) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace: Trace = {}
        # The names of the modules that are running, outermost first.
        self.running = [""]
        # How many matrix products and convolutions ran in each precision.
        self.products: Counter[Precision] = Counter()
        # The modules that have drawn random numbers, in order.
        self.drawing: dict[str, None] = {}
        self._overwritten = overwritten
        self._contents: WeakKeyDictionary[UntypedStorage, _Contents] = WeakKeyDictionary()

    def describe(self, key: Key, tensor: Tensor, inputs: frozenset[Key]) -> Value:
        """What is computed from `tensor` after this has the value as its source.

        Where no op tells its sources, as after numpy or a raw kernel, they are the `inputs`.
        """
        plain = _has_storage(tensor) and not (tensor.is_quantized or tensor.is_complex())
        shape = tuple((tensor if plain else comparable(tensor)).shape)
        value = self.trace[key] = Value(key, self.running[-1], shape, tensor.dtype, inputs)
        if not _has_storage(tensor):
            return value
        storage = tensor.untyped_storage()
        contents = self._contents.setdefault(storage, _Contents(value.owner))
        contents.made_by_run |= key.module == "" and key.at == "input"
        view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        if not contents.seen:
            value.owner = contents.writer
            value.writable = contents.made_by_run and not tensor.is_inference()
            value.writable &= not any(n > 1 and not step for n, step in zip(*view[:2], strict=True))
        value.sources, value.precision = contents.sources or inputs, contents.precision
        value.alias_of = contents.seen.get(view)
        contents.seen.setdefault(view, key)
        if tensor.nbytes >= storage.nbytes():
            contents.sources, contents.precision = frozenset([key]), EXACT
        else:
            contents.sources |= {key}
        return value

    def replace(self, key: Key, substitute: Tensor) -> None:
        if _has_storage(substitute):
            contents = _Contents(self.running[-1], frozenset([key]), made_by_run=True)
            view = substitute.shape, substitute.stride(), 0, substitute.dtype
            contents.seen[view] = key
            self._contents[substitute.untyped_storage()] = contents

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(op, "is_view", False):
            result = op(*args, **kwargs)
            if op is torch.ops.aten.lift_fresh.default:  # torch.tensor() makes its result unseen.
                contents = _Contents(self.running[-1], made_by_run=True)
                self._contents.setdefault(result.untyped_storage(), contents)
            return result
        written = list(_tensors(written_arguments(op, args, kwargs)))
        for tensor in written:
            storage = tensor.untyped_storage()
            if not self._made(tensor) and id(storage) not in self._overwritten:
                self._overwritten[id(storage)] = storage, storage.clone()
        result = op(*args, **kwargs)

        read = {x.untyped_storage(): x for x in _tensors([*args, *kwargs.values()])}
        known = [self._contents[each] for each in read if each in self._contents]
        outputs = list(_tensors([result]))
        sources = frozenset[Key]().union(*(each.sources for each in known))
        own = self._precision(op, [*read.values(), *outputs])
        precision = max([own, *(each.precision for each in known)])
        for tensor in outputs:
            if (storage := tensor.untyped_storage()) not in read:
                self._contents[storage] = _Contents(self.running[-1], sources, precision, True)
        for tensor in written:
            contents = _Contents(self.running[-1], sources, precision, self._made(tensor))
            self._contents[tensor.untyped_storage()] = contents
        return result

    def _made(self, tensor: Tensor) -> bool:
        """Whether its memory is this run's, unlike that of a weight."""
        contents = self._contents.get(tensor.untyped_storage())
        return contents is not None and contents.made_by_run

    def _precision(self, op: Any, tensors: list[Tensor]) -> Precision:
        name, found = _described(op)
        if name.startswith(_DRAWS):
            self.drawing[self.running[-1]] = None
        for each in tensors:
            is_weight = each.dtype is torch.int8 and each.dim() > 1 and not self._made(each)
            found = max(found, INT8 if is_weight else precision_of(each.dtype))
        if name in _PRODUCTS or name in _CUDNN_PRODUCTS:
            if found == FLOAT32 and tensors[0].is_cuda and _uses_tf32(name):
                found = TF32
            self.products[found] += 1
        return found


@functools.cache
def _described(op: Any) -> tuple[str, Precision]:
    """A dynamically quantised op takes and returns float32, and its weights are packed."""
    full = op.name()
    if not any(word in full for word in ("quantized", "fake_quant")):
        return op_name(op), EXACT
    return op_name(op), FLOAT16 if "fp16" in full else INT8


def _uses_tf32(name: str) -> bool:
    cudnn: Any = torch.backends.cudnn
    backends = {"convolution": cudnn.conv, "cudnn_rnn": cudnn.rnn}
    return bool(backends.get(name, torch.backends.cuda.matmul).fp32_precision == "tf32")


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or has_own_dispatch(tensor))


def _tensors(values: Any) -> Iterator[Tensor]:
    for each in values:
        if isinstance(each, list | tuple):
            yield from _tensors(each)
        elif isinstance(each, Tensor) and _has_storage(each):
            yield each
