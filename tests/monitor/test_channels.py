import pytest
import torch
from torch import nn

import pyhookext as hx
from tests.inputs import padding
from tests.reference import assert_channels, assert_stats
from tests.support import Apply


def remarks(mon, name):
    record = mon.report()._record
    return record.sites[record.index[name, "output"]].remarks


def test_each_gradient_keeps_the_mask_of_its_own_pass(backend):
    model = nn.Linear(3, 20)
    masks, mon = [padding(4, 6), padding(2, 9)], hx.watch(model, channel_dim=-1)
    outputs = []
    for mask in masks:
        mon.mask(reused := mask.long())
        reused.zero_()
        outputs.append(model(torch.randn(*mask.shape, 3)))
    mon.mask(None)
    sum(each.square().sum() for each in outputs).backward()
    for source in (mon, mon.report()):
        assert_channels(source[""], outputs, -1, masks)
        assert_channels(source.at("grad_output")[""], [2 * x for x in outputs], -1, masks)


def test_a_site_that_the_mask_does_not_fit_is_counted_whole_and_marked():
    model, x = nn.Sequential(nn.Identity(), nn.Flatten(0, 1)), torch.randn(4, 6, 3)
    with hx.watch(model) as mon:
        mon.mask(mask := padding(4, 6))
        model(x)
    assert_stats(mon["0"], x[mask])
    assert_stats(mon["1"], x)
    assert (remarks(mon, "0"), remarks(mon, "1")) == (set(), {"unmasked"})


def test_a_site_whose_width_varies_has_no_channels():
    model, inputs = nn.ReLU(), [torch.rand(2, 3), torch.rand(2, 5), torch.rand(2, 3)]
    mon = hx.watch(model, channel_dim=1)
    for x in inputs:
        model(x)
    assert_stats(mon[""], *inputs)
    assert mon[""].channels is mon.report()[""].channels is None
    assert remarks(mon, "") == {"no_channels"}
    mon.reset()
    model(inputs[1])
    assert_channels(mon[""], inputs[1:2], 1)


@pytest.mark.parametrize(
    ("layers", "shape", "widths"),
    [
        (lambda: [nn.Conv2d(3, 7, 1), nn.ReLU(), nn.Flatten()], (2, 3, 4, 5), [7, 7, 140]),
        (lambda: [nn.Conv2d(3, 7, 1)], (3, 4, 5), [7]),
        (lambda: [nn.Conv1d(3, 7, 1), nn.GroupNorm(1, 7), nn.GELU()], (2, 3, 9), [7, 7, 7]),
        (lambda: [nn.Dropout(), nn.Linear(3, 7), nn.GELU()], (2, 9, 3), [3, 7, 7]),
        (lambda: [nn.LayerNorm(3), nn.Linear(3, 7), nn.GELU()], (2, 4, 5, 3), [3, 7, 7]),
        (
            lambda: [nn.Conv2d(3, 7, 1), Apply(lambda x: x.flatten(2).mT), nn.Dropout()],
            (2, 3, 4, 5),
            [7, 7, 7],
        ),
        (lambda: [nn.Sequential(nn.Conv1d(3, 7, 1), nn.ReLU())], (2, 3, 9), [7]),
        (lambda: [nn.Sequential(nn.Linear(3, 7), nn.ReLU())], (2, 9, 3), [7]),
    ],
)
def test_auto(layers, shape, widths):
    model = nn.Sequential(*layers())
    with hx.watch(model, ["*", ""], channel_dim="auto") as mon:
        model(torch.randn(shape))
    assert [len(each.channels) for each in mon.values()] == [widths[-1], *widths]
