"""Tells which samples of a batch a tensor's elements belong to, where shapes leave no doubt."""

from collections.abc import Iterable

from torch import Tensor, nn

from pyhookext.incidents.model_call import ModelCall


class BatchLayout:
    """The batch is the first dimension of the model's first argument."""

    def __init__(self, model: nn.Module) -> None:
        # Such a layer leaves open whether the model takes the batch or the sequence first.
        self._sequence_first = any(
            vars(each).get("batch_first") is False for each in model.modules()
        )
        self._weight_shapes = {tuple(sorted(each.shape)) for each in model.parameters()}

    def size(self, call: ModelCall | None) -> int | None:
        tensors = call.tensors if call and not self._sequence_first else []
        return next((len(each) for each in tensors if each.dim()), None)

    def dim(self, tensor: Tensor, call: ModelCall | None, outer: bool = False) -> int | None:
        """`outer` says that the model takes or returns it."""
        size, shape = self.size(call), list(tensor.shape)
        if outer:
            return 0 if shape and shape[0] == size else None
        if shape.count(size or -1) != 1 or tuple(sorted(shape)) in self._weight_shapes:
            return None
        return next((dim for dim in range(len(shape[:2])) if shape[dim] == size), None)


def by_sample(tensor: Tensor, dim: int) -> Tensor:
    """With a row for each sample."""
    return tensor.movedim(dim, 0).reshape(tensor.size(dim), -1)


def places(chosen: Iterable[bool]) -> tuple[int, ...]:
    return tuple(place for place, each in enumerate(chosen) if each)
