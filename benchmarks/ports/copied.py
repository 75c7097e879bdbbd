"""Models against their own copies, which have fused attention where the reference's is eager."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.ports.cases import (
    PRECISIONS,
    Bug,
    Family,
    Models,
    like_trained,
    setting,
    swap,
    transpose,
)
from benchmarks.ports.rewritten import DEPTH, HEADS, SIZES, TOKENS, VOCABULARY, WIDTH, tokens


def padded() -> dict[str, Tensor]:
    mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 7]])
    return {"input_ids": tokens(), "attention_mask": mask.long()}


def of_library(name: str, make_input: Callable[[], Any], **sizes: Any) -> Callable[[], Models]:
    def make() -> Models:
        kind = getattr(transformers, name)
        reference, candidate = (
            kind(kind.config_class(**sizes | {"attn_implementation": each}))
            for each in ("eager", "sdpa")
        )
        candidate.load_state_dict(like_trained(reference).state_dict())
        return reference, candidate, make_input()

    return make


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * WIDTH, 10)

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.lstm(self.embed(ids))[0])


def recurrent() -> Models:
    model = like_trained(Recurrent())
    return model, copy.deepcopy(model), tokens()


def encoder() -> Models:
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, batch_first=True)
    model = like_trained(nn.TransformerEncoder(layer, DEPTH))
    mask = padded()["attention_mask"] == 0
    inputs = {"src": torch.randn(2, TOKENS, WIDTH), "src_key_padding_mask": mask}
    return model, copy.deepcopy(model), inputs


def roll_gates(lstm: Any) -> None:
    lstm.weight_hh_l1.data = lstm.weight_hh_l1.data.roll(WIDTH, 0)


def swap_experts(experts: Any) -> None:
    experts.down_proj.data = experts.down_proj.data.flip(0)


_SIZES = SIZES | {"intermediate_size": 2 * WIDTH}
_WITH_INT8 = (*PRECISIONS, "int8")
_BERT, _LLAMA, _VIT = "bert.encoder.layer.1", "model.layers.1", "vit.layers.1"
_T5 = "decoder.block.1.layer"
FAMILIES = (
    Family(
        "bert",
        of_library("BertForMaskedLM", padded, **_SIZES),
        {
            "eps": Bug(f"{_BERT}.output.LayerNorm", setting(eps=1e-5), subtle=True),
            "transposed": Bug(f"{_BERT}.attention.self.query", transpose),
            "no_bias": Bug(f"{_BERT}.attention.self.value", setting(bias=None)),
            "no_scale": Bug(f"{_BERT}.attention.self", setting(scaling=1.0)),
            "train_mode": Bug(f"{_BERT}.output.dropout", nn.Module.train),
        },
        _WITH_INT8,
    ),
    Family(
        "llama",
        of_library("LlamaForCausalLM", padded, **_SIZES, num_key_value_heads=2),
        {
            "eps": Bug(f"{_LLAMA}.input_layernorm", setting(variance_epsilon=1e-5), subtle=True),
            "transposed": Bug(f"{_LLAMA}.self_attn.q_proj", transpose),
            "activation": Bug(
                f"{_LLAMA}.mlp", setting(act_fn=nn.GELU()), (f"{_LLAMA}.mlp.act_fn",)
            ),
            "swapped": Bug(
                f"{_LLAMA}.mlp",
                swap("gate_proj", "up_proj"),
                (f"{_LLAMA}.mlp.gate_proj", f"{_LLAMA}.mlp.up_proj"),
            ),
        },
        _WITH_INT8,
    ),
    Family(
        "mixtral",
        of_library("MixtralForCausalLM", tokens, **_SIZES, num_key_value_heads=2),
        {
            "top_k": Bug(f"{_LLAMA}.mlp.gate", setting(top_k=1)),
            "experts": Bug(f"{_LLAMA}.mlp.experts", swap_experts),
            "transposed": Bug(f"{_LLAMA}.self_attn.o_proj", transpose),
        },
    ),
    Family(
        "vit",
        of_library(
            "ViTForImageClassification",
            lambda: torch.randn(2, 3, 32, 32),
            **_SIZES,
            image_size=32,
            patch_size=8,
        ),
        {
            "eps": Bug(f"{_VIT}.layernorm_after", setting(eps=1e-5), subtle=True),
            "no_bias": Bug("vit.embeddings.patch_embeddings.projection", setting(bias=None)),
            "gelu": Bug(
                f"{_VIT}.mlp",
                setting(activation_fn=nn.GELU("tanh")),
                (f"{_VIT}.mlp.activation_fn",),
                subtle=True,
            ),
        },
        _WITH_INT8,
    ),
    Family(
        "t5",
        of_library(
            "T5ForConditionalGeneration",
            lambda: padded() | {"decoder_input_ids": tokens()[:, :10]},
            **SIZES,
            d_kv=16,
            d_ff=2 * WIDTH,
        ),
        {
            "eps": Bug(f"{_T5}.1.layer_norm", setting(variance_epsilon=1e-4), subtle=True),
            "transposed": Bug(f"{_T5}.1.EncDecAttention.k", transpose),
            "buckets": Bug(
                "encoder.block.0.layer.0.SelfAttention", setting(relative_attention_max_distance=32)
            ),
        },
        _WITH_INT8,
    ),
    Family(
        "lstm",
        recurrent,
        {"gates": Bug("lstm", roll_gates), "batch_first": Bug("lstm", setting(batch_first=False))},
        _WITH_INT8,
    ),
    Family(
        "torch's encoder",
        encoder,
        {
            "eps": Bug("layers.1.norm2", setting(eps=1e-4), subtle=True),
            "no_bias": Bug("layers.1.linear2", setting(bias=None)),
        },
    ),
)
