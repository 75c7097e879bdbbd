"""No optimizer. It ends by SIGTERM."""

import os
import signal
import time

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
with torch.inference_mode():
    nn.MSELoss()(model(torch.ones(1, 4)), torch.ones(1, 2))
    # As `generate` does.
    call = model.__call__
    call(torch.ones(2, 4))
    call(torch.ones(3, 4))
model(torch.ones(4, 4)).sum().backward()
with torch.no_grad():
    model(torch.ones(5, 4))
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
