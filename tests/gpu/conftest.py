import contextlib
from unittest import mock

import pytest
import torch

from pyhookext.monitor.transfers import Transfers
from tests.replicas import HARDWARE


class Cpu:
    """Runs the GPU tests' own code on any machine. Here everything happens at once and in order."""

    device = torch.device("cpu")

    def stream(self):
        """A context that runs its work on a new stream."""
        return contextlib.nullcontext()

    def stall(self):
        """Keep the current stream busy, so that anything that fails to wait for it overtakes it."""

    def synchronize(self):
        pass

    @contextlib.contextmanager
    def forbid_syncs(self):
        names = "cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"
        reads, poll = {name: getattr(torch.Tensor, name) for name in names}, Transfers.poll

        def deliver(transfers):
            """What it delivers has reached the host, where reading is no sync."""
            with mock.patch.multiple(torch.Tensor, **reads):
                poll(transfers)

        with pytest.MonkeyPatch.context() as patch:
            for name in names:
                patch.setattr(torch.Tensor, name, lambda _: pytest.fail("a GPU would sync here"))
            patch.setattr(Transfers, "poll", deliver)
            yield

    def graph(self, work):
        """Run `work` once to warm up, and return a function that runs it again."""
        work()
        return work


class Gpu(Cpu):
    device = torch.device("cuda", 0)

    def stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    def stall(self):
        torch.cuda._sleep(100_000_000)

    def synchronize(self):
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def forbid_syncs(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def graph(self, work):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.synchronize()
        with torch.cuda.stream(stream):
            work()
        with torch.cuda.graph(graph, stream=stream):
            work()
        return graph.replay


@pytest.fixture(params=HARDWARE)
def hardware(request):
    chosen = Gpu() if request.param == "cuda" else Cpu()
    yield chosen
    chosen.synchronize()
