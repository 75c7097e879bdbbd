"""ResNet-18 and distilgpt2 with random weights, so that nothing is downloaded."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn


@dataclass
class Workload:
    name: str
    model: nn.Module
    make_input: Callable[[], Tensor]

    def copy(self) -> nn.Module:
        """A model to hook that shares the weights, so that all runners read the same memory."""
        shared = {id(parameter): parameter for parameter in self.model.parameters()}
        return copy.deepcopy(self.model, shared)


def resnet18() -> Workload:
    config = transformers.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic"
    )
    config.num_labels = 1000
    model = transformers.ResNetForImageClassification(config).eval()
    return Workload("ResNet-18, 4x3x224x224", model, lambda: torch.randn(4, 3, 224, 224))


def distilgpt2() -> Workload:
    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    return Workload("distilgpt2, 2x128", model, lambda: torch.randint(50257, (2, 128)))


def forward(model: nn.Module) -> Callable[[Tensor], object]:
    return torch.no_grad()(lambda x: model(x))


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[Tensor], None]:
    model.train()

    def step(x: Tensor) -> None:
        logits = model(x).logits.flatten(0, -2)
        nn.functional.cross_entropy(logits, torch.arange(len(logits))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
