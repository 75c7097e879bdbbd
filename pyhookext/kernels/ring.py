"""A capture buffer: equal slots on a device, and a cursor that lives beside them."""

import torch
from torch import Tensor

from pyhookext.errors import UnsupportedError
from pyhookext.kernels import backends, native
from pyhookext.kernels.state import zero_words
from pyhookext.kernels.streams import CudaStreamOrder, StreamOrder, refuse_while_capturing

_CASTABLE = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CURSOR_WORDS = 2


class Ring:
    """The device picks where a write lands, so replays of a CUDA graph fill slot after slot."""

    def __init__(self, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self.slot_elements = dtype, device, 0
        self._cursor = zero_words(device, _CURSOR_WORDS)
        self._slots = torch.empty(slots, 0, dtype=dtype, device=device)
        self._streams = StreamOrder.on(device)
        self._has_streams = isinstance(self._streams, CudaStreamOrder)
        self._streams.adopt(self._cursor)
        self._native_sources: tuple[torch.dtype, ...] = ()
        if backends.is_native(device) and dtype in native.DTYPES:
            self._native_sources = _CASTABLE if dtype in _CASTABLE else (dtype,)

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def grow(self, slot_elements: int) -> None:
        """Keeps what the slots hold, except that a lone slot is about to be overwritten anyway."""
        refuse_while_capturing(self.device)
        if self._streams.captured:
            raise UnsupportedError(
                f"Expected at most {self.slot_elements:,} elements, because a CUDA graph writes to "
                f"this capture buffer and it cannot move, but found {slot_elements:,}. Run the "
                "largest input once before capturing the graph."
            )
        count = len(self._slots)
        with self._streams.exclusive(), torch.inference_mode(False):
            if count == 1:
                self._replace_slots(self._slots.new_empty(1, 0))
            grown = self._slots.new_empty(count, slot_elements)
            grown[:, : self.slot_elements] = self._slots
            self._replace_slots(grown)

    def write(self, tensor: Tensor, advance: int) -> None:
        """Move the cursor on, and copy a plain dense tensor to its slot in row-major order."""
        write = native.store if tensor.dtype in self._native_sources else _store_in_torch
        if not self._has_streams:
            write(tensor, self._slots, self._cursor, advance)
            return
        with self._streams.exclusive():
            write(tensor, self._slots, self._cursor, advance)

    def read(self, behind: int, elements: int) -> Tensor:
        """A flat copy of the start of the slot that lies `behind` the cursor."""
        slots = self._slots
        with self._streams.exclusive():
            if len(slots) == 1 or not elements:
                return slots[0, :elements].clone()
            row = _bytes(slots, elements).index_select(0, _slot(slots, self._cursor, behind))
        return row.view(-1).view(self.dtype)

    def _replace_slots(self, slots: Tensor) -> None:
        self._streams.release(self._slots)
        self._streams.adopt(slots)
        self._slots, self.slot_elements = slots, slots.size(1)


def _store_in_torch(tensor: Tensor, slots: Tensor, cursor: Tensor, advance: int) -> None:
    cursor[:1] += advance
    if len(slots) == 1:
        slots[0, : tensor.numel()].view(tensor.shape).copy_(tensor.detach())
    elif tensor.numel():
        row = tensor.new_empty(tensor.shape, dtype=slots.dtype).copy_(tensor.detach())
        row = row.view(1, -1).view(torch.uint8)
        _bytes(slots, tensor.numel()).index_copy_(0, _slot(slots, cursor, behind=0), row)


def _slot(slots: Tensor, cursor: Tensor, behind: int) -> Tensor:
    return (cursor[:1] - behind) % len(slots)


def _bytes(slots: Tensor, elements: int) -> Tensor:
    # The index ops lack kernels for some dtypes.
    return slots.view(torch.uint8)[:, : elements * slots.itemsize]
