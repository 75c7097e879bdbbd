"""How much memory a tensor stands for, and how much a device has."""

import functools
import os
from pathlib import Path

import torch
from torch import Tensor

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def bytes_of(tensor: Tensor) -> int:
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return bytes_of(tensor.indices()) + bytes_of(tensor.values())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sum(map(bytes_of, (tensor.crow_indices(), tensor.col_indices(), tensor.values())))
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return sum(map(bytes_of, (tensor.ccol_indices(), tensor.row_indices(), tensor.values())))
    return tensor.numel() * tensor.element_size()


def byte_text(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"


@functools.cache
def memory_of(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        return int(torch.get_device_module(device).get_device_properties(device).total_memory)
    if not hasattr(os, "sysconf"):  # Windows gives no figure without another dependency.
        return 2**36
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, _CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            sizes.append(int(text))
    return min(sizes)
