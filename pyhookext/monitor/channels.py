"""Which dimension of a site's tensors holds the channels."""

from typing import Any, Literal, NamedTuple, TypeAlias

from torch import nn

from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.hooks.selection import Named

ChannelDim: TypeAlias = int | Literal["auto"] | None

_CHANNELS_LAST = (
    *(nn.Linear, nn.Bilinear, nn.Embedding, nn.LayerNorm, nn.RMSNorm),
    *(nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
)
_CHANNELS_FIRST = {
    1: (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.MaxPool1d),
    2: (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.InstanceNorm2d, nn.MaxPool2d),
    3: (nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.InstanceNorm3d, nn.MaxPool3d),
}


class _Rule(NamedTuple):
    """`spatial` is the number of dimensions after the channel, or None for all but the batch."""

    spatial: int | None
    # False for a rule that is taken from a neighbouring layer.
    certain: bool = True


class ChannelChooser:
    def __init__(self, channel_dim: Any, named: Named) -> None:
        if channel_dim != "auto" and type(channel_dim) is not int:
            raise InvalidTypeError(
                f"Expected channel_dim to be an int, 'auto' or None, but found {channel_dim!r}."
            )
        self._fixed: int | None = None if channel_dim == "auto" else channel_dim
        self._rules = _rules(named) if self._fixed is None else {}

    def dim(self, layer: str, rank: int) -> int | None:
        """Not negative. None if a tensor of that rank has no such dimension."""
        if self._fixed is not None:
            return self._fixed % rank if -rank <= self._fixed < rank else None
        rule = self._rules.get(layer)
        if rule and rule.spatial == 0 and rank:
            return rank - 1
        if rank < 2:
            return None
        if rule and rule.certain:
            unbatched = rule.spatial is not None and rule.spatial > 1 and rank == rule.spatial + 1
            return 0 if unbatched else 1
        # Three dimensions are batch, token and channel, unless a 1-d layer is near.
        return 2 if rank == 3 and not (rule and rule.spatial == 1) else 1


def _rules(named: Named) -> dict[str, _Rule]:
    """An activation goes by the layer before it, and a block by the last layer inside it."""
    rules: dict[str, _Rule] = {}
    last_child: dict[str, str] = {}
    before: _Rule | None = None
    for name, module in named.items():
        if own := _own_rule(module):
            rules[name] = own
            before = before if own.spatial is None else own._replace(certain=False)
        elif before:
            rules[name] = before
        if name:
            last_child[name.rpartition(".")[0]] = name
    for name, module in reversed(named.items()):
        inner = rules.get(last_child[name]) if name in last_child else None
        if inner and isinstance(module, nn.Sequential):
            rules[name] = inner
        elif inner and not _own_rule(module):
            # Blocks of images may end in a Linear too, and still have their channels first.
            rules[name] = _Rule(1 if inner.spatial == 1 else None, certain=False)
    return rules


def _own_rule(module: nn.Module) -> _Rule | None:
    # Transformers has its own Linear and norms. ConvNeXt's norm says which way it goes.
    if getattr(module, "data_format", None) == "channels_first" or isinstance(
        module, nn.GroupNorm | nn.SyncBatchNorm
    ):
        return _Rule(None)
    kind = type_name(module)
    if kind.endswith("2d") and isinstance(module, nn.LayerNorm):
        return _Rule(2)
    if isinstance(module, _CHANNELS_LAST) or kind == "Conv1D" or kind.endswith("RMSNorm"):
        return _Rule(0)
    return next(
        (_Rule(n) for n, kinds in _CHANNELS_FIRST.items() if isinstance(module, kinds)), None
    )
