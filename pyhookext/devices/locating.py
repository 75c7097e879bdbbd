"""`placement`: which tensors are on which device."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from pyhookext.devices.containers import items
from pyhookext.devices.moving import counts_on_host
from pyhookext.devices.sizes import byte_text, bytes_of
from pyhookext.errors import type_name
from pyhookext.text import printable
from pyhookext.torch_internals import local_tensor
from pyhookext.torch_internals.serialization import tensor_slots
from pyhookext.wrappers import join, plain_names


class Placed(NamedTuple):
    """One tensor. `part` is the model, optimizer or batch that it belongs to."""

    part: str
    name: str
    device: torch.device
    dtype: torch.dtype
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Placement:
    """Where the tensors are. Print it, or read `tensors`, `devices` and `bytes`."""

    tensors: tuple[Placed, ...]

    @property
    def bytes(self) -> dict[torch.device, int]:
        """The bytes on each device."""
        totals: dict[torch.device, int] = {}
        for tensor in self.tensors:
            totals[tensor.device] = totals.get(tensor.device, 0) + tensor.bytes
        return totals

    @property
    def devices(self) -> list[torch.device]:
        return list(self.bytes)

    def __repr__(self) -> str:
        if not self.tensors:
            return "No tensors."
        groups: dict[tuple[str, torch.device, torch.dtype], list[Placed]] = {}
        for tensor in self.tensors:
            groups.setdefault((tensor.part, tensor.device, tensor.dtype), []).append(tensor)
        rows = [_row(group) for group in groups.values()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        totals = ", ".join(f"{device} ({byte_text(size)})" for device, size in self.bytes.items())
        count = len(self.devices)
        verdict = f"All on {totals}." if count == 1 else f"Split over {count} devices: {totals}."
        return "\n".join([verdict, *lines])


def _row(group: list[Placed]) -> list[str]:
    names = [tensor.name for tensor in group if tensor.name]
    return [
        printable(group[0].part),
        str(group[0].device),
        str(group[0].dtype).removeprefix("torch."),
        f"{len(group):,} tensor{'s' if len(group) > 1 else ''}",
        byte_text(sum(tensor.bytes for tensor in group)),
        printable(", ".join(names[:3]) + (", ..." if len(names) > 3 else "")),
    ]


def placement(obj: object, *more: object) -> Placement:
    """Where the tensors of models, optimizers and nested containers are.

        print(hx.placement(model, optimizer, batch))

    A shared tensor counts once. Step counters that torch keeps on the CPU by design are left out.
    """
    seen: dict[int, object] = {}
    names: dict[int, str] = {}
    return Placement(
        tuple(
            Placed(part, name, tensor.device, tensor.dtype, bytes_of(local_tensor(tensor)))
            for each in (obj, *more)
            for part, name, tensor in _walk(each, "", seen, names)
        )
    )


def _walk(
    obj: Any, path: str, seen: dict[int, object], names: dict[int, str], part: str = "data"
) -> Iterator[tuple[str, str, Tensor]]:
    if id(obj) in seen:
        return
    seen[id(obj)] = obj
    if isinstance(obj, Tensor):
        yield part, path, obj
        return
    if isinstance(obj, nn.Module | Optimizer):
        part = type_name(obj) if not path or path.isdecimal() else f"{path} ({type_name(obj)})"
        path = ""
    for name, item in _items(obj, names):
        yield from _walk(item, join(path, str(name)), seen, names, part)


def _items(obj: Any, names: dict[int, str]) -> Iterator[tuple[object, object]]:
    if isinstance(obj, nn.Module):
        slots = {join(path, name): tensor for path, _, name, tensor in tensor_slots(obj)}
        for key, name in plain_names(obj, slots).items():
            yield names.setdefault(id(slots[key]), name), slots[key]
    elif isinstance(obj, Optimizer):
        held = ((group, each) for group in obj.param_groups for each in group["params"])
        for index, (group, parameter) in enumerate(held):
            name = names.get(id(parameter), f"params.{index}")
            yield name, parameter
            for entry, value in obj.state.get(parameter, {}).items():
                if not counts_on_host(group, entry):
                    yield f"{name}.{entry}", value
    elif isinstance(obj, PackedSequence):
        yield "data", obj.data
    else:
        yield from items(obj)
