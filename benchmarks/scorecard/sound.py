"""Runs with no fault. Any warning or error here is a false alarm."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.scorecard import tasks
from benchmarks.scorecard.scoring import Case, Watch
from benchmarks.scorecard.tasks import Task

_LINES = [each + "." for each in tasks.PROSE.split(". ") if 20 < len(each) < 120]


def _train(make: Callable[[], Task], steps: int, warm_up: int, watch: Watch) -> None:
    task = make()
    optimizer = torch.optim.AdamW([x for x in task.model.parameters() if x.requires_grad], task.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, step / warm_up) if warm_up else 1
    )
    watch(task.model.train(), optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        task.loss().backward()
        nn.utils.clip_grad_norm_(task.model.parameters(), 1)
        optimizer.step()
        scheduler.step()


def case(make: Callable[[], Task], steps: int = 40, warm_up: int = 0, name: str = "") -> Case:
    return Case(name or make.__name__, functools.partial(_train, make, steps, warm_up))


def _sentences(name: str) -> Callable[[int], Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return lambda size: tokenizer(
        [_LINES[n] for n in torch.randint(len(_LINES), (size,))], return_tensors="pt", padding=True
    )


def _generation(kind: Any, name: str, lr: float) -> Task:
    model, sentences = kind.from_pretrained(name), _sentences(name)

    def loss() -> Tensor:
        text = sentences(2)
        return model(**text, labels=text.input_ids.masked_fill(text.attention_mask == 0, -100)).loss

    return Task(model, loss, lr=lr)


def pretrained_gpt2() -> Task:
    return _generation(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", 2e-5)


def pretrained_t5() -> Task:
    return _generation(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", 1e-4)


def pretrained_bert() -> Task:
    sentences = _sentences(name := "distilbert/distilbert-base-uncased")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def loss() -> Tensor:
        ids, mask = (text := sentences(4)).input_ids, text.attention_mask
        return model(ids, mask, labels=mask[:, -1]).loss

    return Task(model, loss, lr=2e-5)


def pretrained_resnet() -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
    )
    return tasks.image_task(model, "", 1e-4, size=4, side=64)


def pretrained_vit() -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small")
    return tasks.image_task(model, "", 1e-5, size=2, side=56)


def deep_llama() -> Task:
    return replace(tasks.llama(30), lr=1e-3)


def zero_init_residual() -> Task:
    task = tasks.resnet()
    for name, module in task.model.named_modules():
        if name.endswith("layer.1.normalization"):
            nn.init.zeros_(module.weight)
    return task


def _separable(model: nn.Module, lr: float) -> Task:
    x = torch.randn(64, 16)
    return Task(model, lambda: functional.cross_entropy(model(x), (x[:, 0] > 0).long()), lr=lr)


def converged_classifier() -> Task:
    return _separable(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 2)), 3e-2)


class _SqrtFeatures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc, self.act, self.head = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.act(self.fc(x)).sqrt())


def harmless_infinite_gradient() -> Task:
    """The ReLU's backward drops the infinite slope at 0, so no weight sees it."""
    return _separable(_SqrtFeatures(), 1e-2)


def clip() -> Task:
    """It returns many tensors, and trains a scalar temperature."""
    config = transformers.CLIPConfig(
        text_config={**tasks.TINY, "vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**tasks.TINY, "image_size": 16, "patch_size": 8},
    )
    model, ids, x = transformers.CLIPModel(config), tasks.tokens(8, 8), tasks.images(8, 16)[0]
    return Task(model, lambda: model(input_ids=ids, pixel_values=x, return_loss=True).loss, lr=1e-3)


# These download their weights.
PRETRAINED = [
    case(each, 5)
    for each in (pretrained_gpt2, pretrained_bert, pretrained_t5, pretrained_resnet, pretrained_vit)
]
CASES = [
    *map(case, (tasks.llama, tasks.mixtral, tasks.bert, tasks.lora, zero_init_residual, clip)),
    case(deep_llama, 60),
    case(tasks.lora, 1, name="lora_first_step"),
    case(tasks.convnext, warm_up=2000, name="layer_scale"),
    case(tasks.gpt2, warm_up=100, name="warm_up_from_zero"),
    case(converged_classifier, 500),
    case(harmless_infinite_gradient, 100),
]
LONGER = [case(each, 300, 30, f"{each.__name__} for 300 steps") for each in tasks.TASKS]
