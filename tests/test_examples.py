import pytest
import torch

import pyhookext as hx
from examples import watch_distilgpt2
from tests.reference import assert_stats
from tests.support import python


def test_demo():
    assert "grad_output" in python("examples/demo.py").stdout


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
    assert "transformer.h.5.mlp.c_proj" in capsys.readouterr().out
