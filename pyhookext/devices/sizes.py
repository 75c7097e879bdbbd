"""How much memory a tensor stands for."""

import torch
from torch import Tensor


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
