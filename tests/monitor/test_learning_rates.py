"""The learning rate and the order of execution, which a record holds beside what was chosen."""

import torch
from torch import nn

import pyhookext as hx
from pyhookext.record.record import LEARNING_RATE


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.first(x))


def test_rates_and_order_survive_resuming_and_saving(tmp_path):
    model = Backwards()
    groups = [
        {"params": model.first.parameters()},
        {"params": model.last.parameters(), "lr": torch.tensor(0.25)},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 8)
    with hx.watch(model, optimizer=optimizer, every=2) as mon:
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(2, 4)).mean().backward()
            optimizer.step()
            scheduler.step()
    assert list(mon) == ["last", "first"]
    resumed = hx.watch(model)
    resumed.load_state_dict(mon.state_dict())
    resumed.report().save(tmp_path / "run.json")

    record = hx.open_run(tmp_path / "run.json")._record
    assert list(record.chosen.called) == ["first", "last"]
    for group, peak in (("0", 0.5), ("1", 0.25)):
        history = record.steps_of(record.index[group, LEARNING_RATE])
        assert history["step"].tolist() == [0, 2, 4]
        assert history["mean"].tolist() == [0, peak / 4, peak / 2]
