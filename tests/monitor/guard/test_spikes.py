import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyhookext as hx
from tests.incidents.making import Net, batch, sound, train, watched


def spikes(model, batches, **options):
    optimizer, mon = watched(model, **{"on_spike": "skip", "explain": True, **options})
    train(model, optimizer, batches)
    assert all(each.kind == "spike" for each in mon.incidents)
    return [(x.step, x.phase, x.name, x.samples) for x in mon.incidents]


def relu_net(between=lambda x: x):
    return Net(between, nn.ReLU())


def test_samples_of_the_input_and_of_the_targets():
    x, y = batch()
    y[3] *= 1000
    batches = [*sound(20), batch([2, 8], 100), batch(), (x, y), *sound(3)]
    assert spikes(relu_net(), batches) == [(20, "input", "fc1", (2, 8)), (22, "loss", "fc2", (3,))]


@pytest.mark.parametrize(("every", "explain"), [(50, True), (1, True), (1, False)])
def test_the_first_layer_where_it_shows(every, explain):
    class Gated(Net):
        def forward(self, x):
            self.block.function = lambda hidden: hidden * (1 + 200 * (x[:, :1] == 0))
            return super().forward(x)

    x, y = batch()
    x[4, 0] = 0
    found = spikes(Gated(), [*sound(20), (x, y), *sound(2)], every=every, explain=explain)
    assert found == [(20, "forward", "block", (4,) * explain)]


@pytest.mark.parametrize("through_parts", [False, True])
def test_clipping_does_not_hide_it(through_parts):
    model = nn.Sequential(relu_net())
    optimizer, mon = watched(model, on_spike="raise")
    for x, y in [*sound(15), batch(0, 100)]:
        optimizer.zero_grad()
        F.mse_loss((model[0] if through_parts else model)(x), y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if float(norm) < 50:
            optimizer.step()
    with pytest.raises(
        FloatingPointError, match=rf"rose to {norm:.3g} in step 15".replace("+", ".")
    ):
        optimizer.step()
    assert len(mon.incidents) == 1


def test_a_lasting_change_becomes_the_level():
    scaled = [(x * 30, y * 30) for x, y in sound(40)]
    assert [each[0] for each in spikes(relu_net(), [*sound(20), *scaled])] == [20, 21, 22, 23, 24]


def test_without_gradients_the_output_is_judged():
    model = relu_net()
    mon = hx.watch(model, on_spike="warn")
    with torch.no_grad(), pytest.warns(hx.Notice, match="output rose to .* step 12"):  # noqa: PT031
        for x, _ in [*sound(12), batch(0, 500)]:
            model(x)
            mon.step()


def test_a_noisy_run_never_trips():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer, mon = watched(model, on_spike="raise", on_nonfinite="raise")
    for _ in range(1500):
        x = torch.randn(4, 8)
        labels = (x[:, 0] > 0) ^ (torch.rand(4) < 0.02)
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels.long()).backward()
        optimizer.step()
    assert mon.incidents == ()
