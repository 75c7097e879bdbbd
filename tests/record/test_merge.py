"""Records of any split of the data merge into that of the whole, also through the codec."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyhookext as hx
from pyhookext.record import codec
from pyhookext.record.merge import merge
from tests.reference import assert_channels, assert_figures, values_of

OBSERVATIONS = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.integers(0, 4), st.booleans()),
    min_size=1,
    max_size=12,
)


@given(OBSERVATIONS)
def test_parts_add_up(observations):
    """Each observation has a part, a site, a step, and maybe a NaN."""
    monitors = [hx.watch(nn.Identity(), at="output", channel_dim=1) for _ in range(4)]
    seen = {}
    for now in range(5):
        for part, name, _, spoilt in (each for each in observations if each[2] == now):
            x = torch.randn(3, 2)
            x[0, 0] = math.nan if spoilt else 0
            seen.setdefault(name, {}).setdefault(now, []).append(monitors[part].tap(name, x))
        for mon in monitors:
            mon.step()
    parts = (codec.decode(codec.encode(mon.report()._record), "It") for mon in monitors)
    report = hx.Report(merge(*parts))

    assert list(report) == sorted(seen)
    for name, steps in seen.items():
        assert_channels(report[name], [x for each in steps.values() for x in each], 1)
        history = report.history(name)
        assert history["step"].tolist() == list(steps)
        for n, tensors in enumerate(steps.values()):
            assert_figures(lambda key, n=n, of=history: of[key][n].item(), values_of(*tensors))
    for finding in (x for each in report.findings for x in (each, *each.others)):
        if finding.kind == "nonfinite":
            steps = [
                step for _, name, step, spoilt in observations if spoilt and name == finding.name
            ]
            assert finding.figure == steps.count(min(steps))
            assert f"step {min(steps)}," in finding.sentence
    assert (report.first_nonfinite() is not None) == any(each[3] for each in observations)
    for mon in monitors:
        mon.close()
