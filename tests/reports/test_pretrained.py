"""Healthy models yield a few notes, and no warning."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForImageClassification

import pyhookext as hx
from examples import watch_distilgpt2

pytestmark = pytest.mark.pretrained


def quiet_findings(model, inputs, labels):
    with hx.watch(model, at=("output", "grad_output", "param_grad"), channel_dim="auto") as mon:
        model(inputs, labels=labels).loss.backward()
        mon.step()
    report = mon.report()
    assert len(report.at("grad_output")) > 50
    assert len(report.findings) <= 5, report.findings
    assert {each.severity for each in report.findings} == {"note"}, report.findings
    return {each.kind: each for each in report.findings}


def test_distilgpt2():
    model, tokens = watch_distilgpt2.load()
    assert quiet_findings(model, tokens, tokens)["outlier_channels"].channels[0] == 447


def test_resnet50():
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    # Noise at every scale, which has the spectrum of a photograph.
    scales = (torch.randn(2, 3, size, size) for size in (2, 4, 8, 16, 32, 64))
    images = sum(functional.interpolate(each, 160, mode="bicubic") for each in scales) / 2.5
    quiet_findings(model, images, torch.arange(2))
