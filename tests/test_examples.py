import re

import pytest
import torch

import pyhookext as hx
from examples import port_distilgpt2, watch_distilgpt2
from tests.reference import assert_stats
from tests.support import python


def test_demo(tmp_path):
    last = python("examples/demo.py", tmp_path / "demo.html").stdout.rpartition("\n\n")[2]
    assert re.match(r"log1p made \d+ NaN in 'block3.act'", last)
    assert "return torch.log1p(x / 4)" in last
    assert re.search(r"In samples? \d+", last)


@pytest.mark.pretrained
def test_distilgpt2_matches_float64(capsys):
    model, tokens = watch_distilgpt2.load()
    outputs = {}
    for name, module in model.named_modules():
        if not any(module.children()):
            kept = outputs[name] = []
            module.register_forward_hook(lambda _, __, out, kept=kept: kept.append(out.clone()))
    with hx.watch(model) as mon, torch.no_grad():
        model(tokens)
    assert list(mon) == [name for name in outputs if outputs[name]]
    for name, stats in mon.items():
        assert_stats(stats, *outputs[name])

    watch_distilgpt2.main()
    assert "in transformer.h.1.mlp.c_proj, where" in capsys.readouterr().out


@pytest.mark.pretrained
def test_the_port_of_distilgpt2_is_faulted_and_then_mended(capsys):
    port_distilgpt2.main()
    first, mended, _ = capsys.readouterr().out.split("\n\n")
    assert "first goes wrong in 'blocks.0.attention.out', and in 5 more modules" in first
    assert "Its weight is transposed." in first
    assert "Same: " in mended
