import contextlib

import torch
import torch.nn.functional as F

from tests.incidents.making import Net, assert_identical, batch, watched


def test_passes_do_not_sync_and_a_replay_draws_the_same_numbers(hardware):
    device, drawn = hardware.device, []

    def fails_where_dropped(x):
        drawn.append(F.dropout(x.new_ones(len(x), 1), 0.5 * (len(drawn) >= 3)))
        return x / drawn[-1]

    def next_numbers():
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return torch.rand(4, device=device)

    model = Net(fails_where_dropped).to(device)
    optimizer, mon = watched(model, explain=True)
    for step in range(4):
        x, y = (each.to(device) for each in batch())
        optimizer.zero_grad()
        with hardware.forbid_syncs() if step else contextlib.nullcontext():
            F.mse_loss(model(x), y).backward()
        expected = next_numbers()
        optimizer.step()
        assert_identical(next_numbers(), expected)
    (incident,) = mon.incidents
    assert (incident.step, incident.name, incident.op) == (3, "block", "div")
    assert list(incident.samples) == (drawn[3][:, 0] == 0).nonzero()[:, 0].tolist()
