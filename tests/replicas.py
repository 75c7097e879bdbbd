"""torch's own DataParallel on any machine.

Without a GPU, only the copies between devices and the streams are stood in for. The wrapper,
`replicate` and the threads of `parallel_apply` are torch's.
"""

import contextlib
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

HARDWARE = ["cpu", pytest.param("cuda", marks=pytest.mark.needs_cuda)]


class Machine:
    def __init__(self, kind, monkeypatch):
        self.kind = kind
        if kind == "cpu":
            _simulate(monkeypatch)

    def wrap(self, module, device_ids, **options):
        """On real GPUs, ids past the last one wrap around."""
        if self.kind == "cuda":
            ids = [each % torch.cuda.device_count() for each in device_ids]
            return nn.DataParallel(module.cuda(ids[0]), ids, **options)
        wrapper = nn.DataParallel(module, device_ids, **options)
        wrapper.src_device_obj = torch.device("cpu")
        return wrapper


class _TorchWithoutStreams:
    class accelerator:
        is_available = staticmethod(lambda: True)
        current_accelerator = staticmethod(lambda: torch.device("cpu"))
        current_stream = device_index = staticmethod(lambda _=None: contextlib.nullcontext())

    cuda = SimpleNamespace(
        **dict.fromkeys(("current_stream", "device", "stream"), accelerator.current_stream)
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def _simulate(monkeypatch):
    def replace(module, **attributes):
        for name, value in attributes.items():
            monkeypatch.setattr(sys.modules[f"torch.nn.parallel.{module}"], name, value)

    def scatter(ids, _, dim, batch):
        return tuple(map(torch.clone, torch.chunk(batch, len(ids), dim)))

    def gather(_, dim, *parts):
        return torch.cat(parts, dim) if parts[0].dim() else torch.stack(parts)

    def broadcast(tensors, ids, detach=False):
        sources = [each.detach() for each in tensors] if detach else tensors
        return [[x.clone() if place else x[...] for x in sources] for place in range(len(ids))]

    replace("data_parallel", _get_available_device_type=lambda: "cpu")
    replace("scatter_gather", Scatter=SimpleNamespace(apply=scatter))
    replace("scatter_gather", Gather=SimpleNamespace(apply=gather))
    replace("replicate", _broadcast_coalesced_reshape=broadcast)
    replace("parallel_apply", torch=_TorchWithoutStreams())


class LastShardFirst(nn.Module):
    """Runs its replicas strictly in reverse. The first column of the batch must count from 0."""

    def __init__(self, inner, batch):
        super().__init__()
        self.inner, self.batch = inner, batch
        self.turn = SimpleNamespace(changed=threading.Condition(), end=batch)

    def forward(self, x):
        first, turn = int(x[0, 0]), self.turn
        with turn.changed:
            assert turn.changed.wait_for(lambda: turn.end == first + len(x), timeout=60)
            output = self.inner(x)
            turn.end = first or self.batch
            turn.changed.notify_all()
        return output


def numbered(batch, width=8):
    x = torch.randn(batch, width)
    x[:, 0] = torch.arange(batch)
    return x
