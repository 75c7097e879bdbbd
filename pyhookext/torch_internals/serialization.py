"""The private PyTorch interfaces behind checkpoints and devices."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """The module's path, the module, the attribute and the tensor, for each parameter and buffer."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield path, module, name, tensor


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What `Module.to` does, which would cast complex tensors to a real dtype."""
    model._apply(convert)
