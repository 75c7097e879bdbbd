"""Runs a model in another precision. Each weight is cast as it is used, so no copy is made."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pyhookext.comparison.precision import FLOAT32, precision_of
from pyhookext.incidents.model_call import TensorCopier
from pyhookext.torch_internals.modes import without_modes

_CASTS = {"float", "half", "bfloat16"}
_VIEWS = {"T", "mT", "H", "mH", "data", "real"}
_METADATA = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "data_ptr"}
_METADATA |= {"__len__", "__set__", "register_hook", "untyped_storage", "element_size"}
# These pick from a table, so that only their result needs a cast.
_LOOKUPS = {"embedding", "__getitem__", "index_select"}
_QUANTISED = {"linear", "addmm", "conv1d", "conv2d", "conv3d", "lstm", "gru", "lstm_cell"}
_QUANTISED |= {"gru_cell", "conv_transpose1d", "conv_transpose2d", "multi_head_attention_forward"}
# These refuse a mixture of dtypes.
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", *_QUANTISED}
_ATTENTION = "scaled_dot_product_attention"
_PRODUCTS |= {_ATTENTION, "grid_sample"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
# The most elements of a linear layer's weight that are cast at once.
_BLOCK = 2**20


class Recipe(NamedTuple):
    """The weights get `dtype`. With `throughout` so does every float, even under autocast."""

    dtype: torch.dtype
    throughout: bool
    quantise: bool = False


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


def roundings(model: nn.Module, other: nn.Module) -> dict[str, torch.dtype]:
    """By name, the tensors of `model` that `other` holds with fewer bits, and in which dtype."""
    theirs = [each.detach() for each in weights_of(other).values()]
    dtypes = {x.dtype for x in other.parameters() if x.is_floating_point() and x.itemsize == 2}
    if not dtypes:
        return {}
    low = max(dtypes, key=precision_of)
    by_size: dict[int, list[Tensor]] = {}
    for each in theirs:
        by_size.setdefault(each.numel(), []).append(each)
    parameters = set(map(id, model.parameters()))

    def is_rounded(tensor: Tensor) -> bool:
        peers = by_size.get(tensor.numel(), [])
        if all(each.dtype is low for each in peers):
            # A buffer such as RoPE's inv_freq is often computed afresh in float32.
            return bool(peers) or id(tensor) in parameters
        probes = tensor.detach().flatten()[:4]
        precise = (x for x in peers if precision_of(x.dtype) <= FLOAT32)
        return not any(torch.isin(probes.to(x), x).all() for x in precise)

    finer = ((name, x) for name, x in weights_of(model).items() if x.itemsize > low.itemsize)
    return {name: low for name, tensor in finer if is_rounded(tensor)}


class Recast(TorchFunctionMode):
    """`weights` has by id the tensors to cast, each with a dtype that it is first rounded to."""

    def __init__(self, recipe: Recipe, weights: Mapping[int, torch.dtype | None]) -> None:
        super().__init__()
        self._dtype, self._throughout, self._quantise = recipe
        self._weights = weights
        # The ops that turned out to have no float64 kernel.
        self.in_float32: set[str] = set()
        self._casts: WeakKeyDictionary[UntypedStorage, Callable[[], Tensor]] = WeakKeyDictionary()

    def casting_again_in_backward(self) -> contextlib.AbstractContextManager[Any]:
        """Autograd would keep each cast weight, and so a whole copy of the model."""

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            with without_modes():
                cast = tensor.layout is torch.strided and self._casts.get(tensor.untyped_storage())
                if not cast:
                    return tensor.detach().detach
                view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: cast().as_strided(*view)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
        is_weight = bool(args) and id(args[0]) in self._weights
        if attribute == "dtype" and (
            is_weight or (self._throughout and args[0].is_floating_point())
        ):
            return self._dtype
        if name in _METADATA or (attribute and not (is_weight and attribute in _VIEWS)):
            return func(*args, **kwargs)
        if name in _LOOKUPS and not kwargs.get("max_norm"):
            table = next((each for each in args if id(each) in self._weights), None)
            result = func(*args, **kwargs)
            return result if table is None else self._cast(result, self._weights[id(table)])
        if self._throughout and name in _CASTS and isinstance(args[0], Tensor):
            return self._cast(args[0], self._weights.get(id(args[0]))).to(self._dtype)
        if not (self._throughout and any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))):
            return self._call(func, name, args, kwargs)
        with _without_autocast():
            return self._call(func, name, args, kwargs)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is functional.linear and len(args) > 1 and self._is_large(args[1]):
            return self._linear_in_blocks(*args, **kwargs)
        # What meets a weight takes on its dtype, since few ops accept a mixture.
        flat = [y for x in (*args, *kwargs.values()) for y in (x if type(x) is list else [x])]
        is_mixed = name in _PRODUCTS and len({x.dtype for x in flat if torch.is_tensor(x)}) > 1
        if not (self._throughout or is_mixed or any(id(x) in self._weights for x in flat)):
            with self._unfused(name):
                return func(*args, **kwargs)
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))

        def convert(each: Any) -> Any:
            if type(each) in (list, tuple):
                return type(each)(map(convert, each))
            if isinstance(each, torch.dtype) and each.is_floating_point and name != "view":
                return self._dtype if self._throughout else each
            each = self._cast(each, self._weights.get(id(each)), id(each) in self._weights)
            return _quantised(each) if self._quantise and name in _QUANTISED else each

        args = (*args[:in_place], *map(convert, args[in_place:]))
        kwargs = {key: x if key == "out" else convert(x) for key, x in kwargs.items()}
        if in_place or not self._throughout:
            with self._unfused(name):
                return func(*args, **kwargs)
        try:
            return self._cast(func(*args, **kwargs))
        except RuntimeError as error:
            if self._dtype is not torch.float64 or "Double" not in str(error):
                raise
        self.in_float32.add(name.strip("_"))
        return _in_float32(func, args, kwargs)

    def _unfused(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """Fused attention keeps its scores in float32. The other model's may round them."""
        is_attention = name in (_ATTENTION, "multi_head_attention_forward")
        return (
            _eager_attention()
            if is_attention and self._dtype.itemsize == 2
            else contextlib.nullcontext()
        )

    def _is_large(self, weight: Tensor) -> bool:
        return id(weight) in self._weights and weight.dim() == 2 and weight.numel() > 4 * _BLOCK

    def _linear_in_blocks(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A vocabulary's head can be half of a model."""
        x, step = x.to(self._dtype), max(_BLOCK // weight.shape[1], 1)
        blocks = (self._cast(y, self._weights[id(weight)], True) for y in weight.split(step))
        if self._quantise:
            x, blocks = _quantised(x), (_quantised(each) for each in blocks)
        if torch.is_grad_enabled():
            result = torch.cat([functional.linear(x, each) for each in blocks], -1)
        else:
            result = x.new_empty((*x.shape[:-1], len(weight)))
            for part, block in zip(result.split(step, -1), blocks, strict=True):
                part.copy_(functional.linear(x, block))
        return (
            result if bias is None else result.add_(self._cast(bias, self._weights.get(id(bias))))
        )

    def _cast(self, value: Any, rounding: torch.dtype | None = None, weight: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self._throughout and value.is_complex() and self._dtype.itemsize > 2:
            return value.to(self._dtype.to_complex())
        if not value.is_floating_point() or (value.dtype is self._dtype and rounding is None):
            return value

        def cast() -> Tensor:
            return value.to(rounding or value.dtype).to(dtype)

        dtype = self._dtype
        result = cast()
        if weight and torch.is_grad_enabled() and result is not value:
            self._casts[result.untyped_storage()] = cast
        return result


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def _eager_attention() -> Iterator[None]:
    """Torch keeps this setting with CUDA's, but it holds on every device."""
    settings = torch.backends.cuda
    before = settings.fp16_bf16_reduction_math_sdp_allowed()
    settings.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        settings.allow_fp16_bf16_reduction_math_sdp(before)


def _in_float32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A float32 run would round just as this does, so the result is moved by a few roundings."""

    def widened(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        steps = torch.arange(tensor.numel(), dtype=torch.float64, device=tensor.device)
        return tensor * (1 + 4 * FLOAT32.epsilon * steps.square().cos().view(tensor.shape))

    narrowed = TensorCopier(lambda x: x.float() if x.is_floating_point() else x)
    return TensorCopier(widened)(func(*narrowed(args), **narrowed(kwargs)))


def _quantised(value: Any) -> Any:
    """Rounded to one grid of 7 bits for the whole tensor."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dim() < 2:
        return value
    least, most = value.detach().aminmax()
    step = ((most - least) / 127).clamp_min(1e-30)
    return value + ((value / step).round() * step - value).detach()
