"""DDP, with a bad sample on the second rank."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
network = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(network.parameters(), 0.01)
model = nn.parallel.DistributedDataParallel(network)
for step in range(4):
    x = torch.randn(8, 4)
    if (step, dist.get_rank()) == (2, 1):
        x[6, 0] = torch.nan
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()
assert all(each.isfinite().all() for each in model.parameters())
dist.destroy_process_group()
