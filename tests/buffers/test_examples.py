import pytest
import torch
from torch.testing import assert_close

import pyhookext as hx
from examples import distil_features, lenet, middle_feature


def test_middle_feature(capsys):
    middle_feature.main()
    before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:])
    assert after == pytest.approx(0.1 * before, abs=0.01)


def test_lenet(capsys):
    lenet.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(lenet.AT)
    assert ["(4, 16, 10, 10)" in line for line in lines] == [False, True, True, False]
    assert "min=-" in lines[1]


def test_distillation_learns():
    losses = distil_features.distil(200)
    assert losses[-1] < losses[0] / 5


@pytest.mark.pretrained
def test_grad_cam_equals_the_class_activation_map(capsys):
    from examples import grad_cam

    model = grad_cam.ResNetForImageClassification.from_pretrained(grad_cam.MODEL).eval()
    batch = grad_cam.as_batch(grad_cam.chessboard_in_a_corner())
    label, evidence = grad_cam.grad_cam(model, batch)
    features = model.resnet(batch).last_hidden_state[0]
    weights = model.classifier[1].weight[label] / 49
    assert_close(evidence, torch.einsum("c,chw->hw", weights, features).relu())
    assert min(divmod(int(evidence.argmax()), 7)) >= 4

    grad_cam.main([])
    assert "@" in capsys.readouterr().out


@pytest.mark.pretrained
def test_distilgpt2_equals_its_own_hidden_states():
    from examples import watch_distilgpt2

    model, tokens = watch_distilgpt2.load()
    names = ["drop", *(f"h.{n}" for n in range(5)), "ln_f"]
    with hx.capture(model.transformer, names) as acts:
        expected = model(tokens, output_hidden_states=True).hidden_states
    assert_close([acts[name] for name in names], expected, rtol=0, atol=0)
