"""Which modules compute, and which only hold things for others."""

from torch import nn

from pyhookext.errors import type_name
from pyhookext.torch_internals import children, has_own_parameters

# Children that torch adds to a layer, and that are part of it.
_PARAMETRIZATIONS, _OUTPUT_OBSERVER = "parametrizations", "activation_post_process"
# Quantisation's modules that define a forward which nothing calls.
_NEVER_CALLED = ("PackedParams", "FloatFunctional", "QFunctional")


def is_computing_layer(name: str, module: nn.Module) -> bool:
    """A leaf, or a module that does work of its own which no child's output would show."""
    if _PARAMETRIZATIONS in name.split("."):
        return False
    own = children(module)
    if own.keys() <= {_PARAMETRIZATIONS}:
        return True
    if is_never_called(module) or _forward_of(module) is nn.Sequential.forward:
        return False
    return (
        has_own_parameters(module)
        # Under FSDP1 its parameters are plain attributes.
        or isinstance(module, nn.MultiheadAttention)
        or _PARAMETRIZATIONS in own
        or any(isinstance(x, nn.ParameterList | nn.ParameterDict) for x in own.values())
        or _may_use_weights_of_leaves(module)
        or all(name == _OUTPUT_OBSERVER or _is_helper(x) for name, x in own.items())
    )


def is_never_called(module: nn.Module) -> bool:
    return _forward_of(module) is nn.Module.forward or type_name(module).endswith(_NEVER_CALLED)


def _may_use_weights_of_leaves(module: nn.Module) -> bool:
    """As in `F.linear(x, self.proj.weight)`. Where it only reads a dtype, one more site is seen."""
    code = getattr(_forward_of(module), "__code__", None)
    names_a_weight = code is not None and "weight" in code.co_names
    return names_a_weight and not any(map(children, module.children()))


def _is_helper(module: nn.Module) -> bool:
    """An observer or fake quantiser, or a container with no layer inside."""
    if hasattr(type(module), "calculate_qparams"):
        return True
    inside = (x for name, x in children(module).items() if name != _OUTPUT_OBSERVER)
    return is_never_called(module) and all(map(_is_helper, inside))


def _forward_of(module: nn.Module) -> object:
    return vars(module).get("forward") or getattr(type(module), "forward", None)
