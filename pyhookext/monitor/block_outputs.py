"""Records what repeated blocks return, such as the residual stream, which no layer's output is."""

from collections import Counter
from collections.abc import Container

from torch import Tensor, nn

from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.layer_kinds import is_never_called
from pyhookext.hooks.passes import Call
from pyhookext.hooks.selection import Named, is_scripted
from pyhookext.hooks.sink import Sink
from pyhookext.hooks.sites import Site
from pyhookext.monitor.recorder import Recorder
from pyhookext.record.record import BLOCK_OUTPUT

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def attach_to_blocks(model: nn.Module, named: Named, recorder: Recorder) -> tuple[Attachment, ...]:
    """One attachment, or none for a model without such blocks."""
    if not (blocks := repeated_blocks(named, recorder.sites.kinds)):
        return ()
    recorder.spare_rows += len(blocks)
    attachment = Attachment(model, blocks, ("output",), BlockSink(recorder))
    attachment.sites.quiet = True
    return (attachment,)


class BlockSink(Sink):
    routed = False

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @property
    def paused(self) -> bool:  # type: ignore[override]
        return self._recorder.paused

    def record(self, site: Site, tensor: Tensor, call: Call) -> None:
        name, recorder = site[0], self._recorder
        # A block's further tensors are caches, masks and attention weights.
        if name not in self.sites.kinds or not tensor.is_floating_point():
            return
        if recorder.settings.channels:
            recorder.add((name, BLOCK_OUTPUT), tensor, recorder.is_training(), mask=call.mask)
        else:
            recorder.record((name, BLOCK_OUTPUT), tensor, call)


def repeated_blocks(named: Named, layers: Container[str]) -> list[str]:
    """The children of a container that share their class with a sibling."""
    parents = {
        name: parent
        for name, module in named.items()
        if name
        and name not in layers
        and isinstance(named.get(parent := name.rpartition(".")[0]), _CONTAINERS)
        # There may be thousands, and they return what their last layers do.
        and "expert" not in parent.rpartition(".")[2]
        and type(module).forward is not nn.Sequential.forward
        and not (is_never_called(module) or is_scripted(module))
    }
    counts = Counter((parent, type(named[name])) for name, parent in parents.items())
    return [name for name, parent in parents.items() if counts[parent, type(named[name])] > 1]
