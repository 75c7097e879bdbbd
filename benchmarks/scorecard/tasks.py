"""Small models of many architectures, each with data that it can learn."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

# English prose that every Python has.
PROSE = " ".join(f"{inspect.getdoc(inspect)} {inspect.getdoc(functools.lru_cache)}".split())
BYTES = torch.tensor(list(PROSE.encode("ascii", "ignore")))
TINY: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TINY_LM = {**TINY, "vocab_size": 128, "num_key_value_heads": 2}


@dataclass
class Task:
    model: nn.Module
    # Of a fresh batch.
    loss: Callable[[], Tensor]
    # A layer with weights in the middle of the model, for faults to be planted in.
    inner: str = ""
    # For AdamW.
    lr: float = 3e-3


def tokens(size: int = 4, length: int = 16) -> Tensor:
    return BYTES[torch.randint(len(BYTES) - length, (size, 1)) + torch.arange(length)]


def images(size: int, side: int) -> tuple[Tensor, Tensor]:
    """Smooth noise, with the class in the mean of the first channel."""
    labels = torch.randint(2, (size,))
    x = functional.interpolate(torch.randn(size, 3, 8, 8), size=side, mode="bilinear")
    x[:, 0] += labels[:, None, None] - 0.5
    return x, labels


def language_task(model: nn.Module, inner: str, lr: float = 3e-3) -> Task:
    return Task(model, lambda: model(input_ids=(ids := tokens()), labels=ids).loss, inner, lr)


def image_task(model: Any, inner: str, lr: float = 1e-3, size: int = 8, side: int = 32) -> Task:
    def loss() -> Tensor:
        x, labels = images(size, side)
        return model(pixel_values=x.to(model.dtype), labels=labels).loss

    return Task(model, loss, inner, lr)


def _classification(
    model: nn.Module, data: Callable[[], tuple[Tensor, Tensor]], inner: str
) -> Task:
    def loss() -> Tensor:
        x, labels = data()
        logits = model(x.to(next(model.parameters()).dtype) if x.is_floating_point() else x)
        return functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())

    return Task(model, loss, inner)


def _next_tokens() -> tuple[Tensor, Tensor]:
    ids = tokens(8)
    return ids[:, :-1], ids[:, 1:]


def cnn() -> Task:
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        *(nn.Dropout(0.25), nn.Linear(128, 2)),
    )
    return _classification(model, lambda: images(16, 16), "3")


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.mix = nn.Embedding(128, 32), nn.Linear(32, 32)
        self.lstm = nn.LSTM(32, 32, 2, batch_first=True, dropout=0.1)
        self.head = nn.Linear(32, 128)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.mix(self.embed(ids)))[0])


def lstm() -> Task:
    return _classification(_Recurrent(), _next_tokens, "mix")


def encoder() -> Task:
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    stack = nn.TransformerEncoder(layer, 2)
    model = nn.Sequential(nn.Embedding(128, 32), stack, nn.Linear(32, 128))
    return _classification(model, _next_tokens, "1.layers.1.linear1")


def llama(layers: int = 2) -> Task:
    sizes: dict[str, Any] = {**TINY_LM, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**sizes)
    return language_task(transformers.LlamaForCausalLM(config), "model.layers.1.self_attn.q_proj")


def mixtral() -> Task:
    config = transformers.MixtralConfig(**TINY_LM, output_router_logits=True)
    return language_task(transformers.MixtralForCausalLM(config), "model.layers.0.self_attn.k_proj")


def gpt2() -> Task:
    config = transformers.GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=4)
    return language_task(transformers.GPT2LMHeadModel(config), "transformer.h.1.attn.c_attn")


def bert() -> Task:
    model = transformers.BertForMaskedLM(transformers.BertConfig(**TINY, vocab_size=128))
    return language_task(model, "bert.encoder.layer.1.attention.self.query")


def t5() -> Task:
    config = transformers.T5Config(
        vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_heads=4, num_layers=2
    )
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    return language_task(model, "encoder.block.1.layer.1.DenseReluDense.wi")


class _LoRA(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.lora_A = base, nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_B(self.lora_A(x))


def lora() -> Task:
    model: Any = llama().model.requires_grad_(False)
    for attention in (each.self_attn for each in model.model.layers):
        attention.q_proj, attention.v_proj = _LoRA(attention.q_proj), _LoRA(attention.v_proj)
    return language_task(model, "model.layers.1.self_attn.q_proj.lora_A", 2e-4)


def resnet() -> Task:
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic"
    )
    model = transformers.ResNetForImageClassification(config)
    return image_task(model, "resnet.encoder.stages.1.layers.0.layer.0.convolution")


def convnext() -> Task:
    """With its default layer scale of 1e-6."""
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[2, 2])
    model = transformers.ConvNextForImageClassification(config)
    return image_task(model, "convnext.encoder.stages.1.layers.0.pwconv1")


def vit() -> Task:
    config = transformers.ViTConfig(**TINY, image_size=32, patch_size=8, hidden_dropout_prob=0.1)
    model = transformers.ViTForImageClassification(config)
    queries = [name for name, _ in model.named_modules() if name.endswith(("query", "q_proj"))]
    return image_task(model, queries[-1])


TASKS = (cnn, lstm, encoder, llama, mixtral, gpt2, bert, t5, lora, resnet, convnext, vit)
