"""A capture buffer: equal slots on a device, and a cursor that lives beside them."""

import torch
from torch import Tensor

from pyhookext.kernels import backends, native
from pyhookext.kernels.state import zero_words

_CASTABLE = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CURSOR_WORDS = 2


class Ring:
    """The device picks where a write lands, so replays of a CUDA graph fill slot after slot."""

    def __init__(self, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self.slot_elements = dtype, device, 0
        self._cursor = zero_words(device, _CURSOR_WORDS)
        self._slots = torch.empty(slots, 0, dtype=dtype, device=device)
        self._native_sources: tuple[torch.dtype, ...] = ()
        if backends.is_native(device) and dtype in native.DTYPES:
            self._native_sources = _CASTABLE if dtype in _CASTABLE else (dtype,)

    @property
    def nbytes(self) -> int:
        return self._slots.nbytes

    def grow(self, slot_elements: int) -> None:
        """Keeps what the slots hold, except that a lone slot is about to be overwritten anyway."""
        count = len(self._slots)
        with torch.inference_mode(False):
            if count == 1:
                self._slots, self.slot_elements = self._slots.new_empty(1, 0), 0
            grown = self._slots.new_empty(count, slot_elements)
        grown[:, : self.slot_elements] = self._slots
        self._slots, self.slot_elements = grown, slot_elements

    def write(self, tensor: Tensor, advance: int) -> None:
        """Move the cursor on, and copy a plain dense tensor to its slot in row-major order."""
        if tensor.dtype in self._native_sources:
            native.store(tensor, self._slots, self._cursor, advance)
            return
        self._cursor[0] += advance
        if len(self._slots) == 1:
            self._slots[0, : tensor.numel()].view(tensor.shape).copy_(tensor.detach())
        elif tensor.numel():
            row = tensor.new_empty(tensor.shape, dtype=self.dtype).copy_(tensor.detach())
            row = row.view(1, -1).view(torch.uint8)
            self._bytes(tensor.numel()).index_copy_(0, self._slot(behind=0), row)

    def read(self, behind: int, elements: int) -> Tensor:
        """A flat copy of the start of the slot that lies `behind` the cursor."""
        if len(self._slots) == 1 or not elements:
            return self._slots[0, :elements].clone()
        return self._bytes(elements).index_select(0, self._slot(behind)).view(-1).view(self.dtype)

    def _slot(self, behind: int) -> Tensor:
        return (self._cursor[:1] - behind) % len(self._slots)

    def _bytes(self, elements: int) -> Tensor:
        # The index ops lack kernels for some dtypes.
        return self._slots.view(torch.uint8)[:, : elements * self.dtype.itemsize]
