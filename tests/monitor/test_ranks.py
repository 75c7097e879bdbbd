import pytest
import torch

import pyhookext as hx
from tests.support import python


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_replicated_and_sharded_models_equal_one_process(ranks):
    launch = ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}")
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    done = python(*launch, *loopback, "-m", "tests.monitor.ranks_worker", GLOO_SOCKET_IFNAME="lo")
    assert done.stdout.count("checked") == ranks


def test_all_ranks_of_one_process():
    mon = hx.watch(torch.nn.Identity())
    mon.tap("x", torch.ones(3))
    assert mon.report(all_ranks=True)["x"].l1 == 3
