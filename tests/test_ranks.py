import pytest
import torch.distributed as dist

from pyhookext.ranks import collective_device


@pytest.mark.parametrize(
    ("config", "device"),
    [("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu"), ("xpu:xccl", "xpu")],
)
def test_collectives_use_a_device_that_the_group_has_a_backend_for(monkeypatch, config, device):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert collective_device() == device
