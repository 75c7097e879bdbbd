"""A training script that knows nothing of pyhookext, for `pyhookext run examples/train.py`.

One sample of one batch is empty, and the first layer divides by its norm.
"""

import torch
from torch import Tensor, nn


class Cosine(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x / x.norm(dim=1, keepdim=True))


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = Cosine(8, 16), nn.Linear(16, 1)

    def forward(self, x: Tensor) -> Tensor:
        prediction: Tensor = self.head(self.embed(x).relu())
        return prediction


torch.manual_seed(0)
model, data = Regressor(), torch.randn(200, 32, 8)
data[123, 17] = 0
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for batch in data:
    loss = nn.functional.mse_loss(model(batch), batch[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
