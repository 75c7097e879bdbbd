"""Models of the Transformers library, against ports with other names, orders and layouts."""

import copy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.ports.cases import Bug, Family, Models, like_trained, setting, swap, transpose

DEPTH, WIDTH, HEADS, VOCABULARY, TOKENS = 3, 64, 4, 128, 24
SIZES: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
    "attn_implementation": "eager",
}


def tokens() -> Tensor:
    return torch.randint(VOCABULARY, (2, TOKENS))


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


class Attention(nn.Module):
    """Takes a batch of sequences, or their tokens in one row each."""

    scale: float | None = None
    lookahead = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=q.device).tril(self.lookahead)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, scale=self.scale, enable_gqa=True
        )
        return mixed.transpose(1, 2)

    @staticmethod
    def heads(x: Tensor) -> Tensor:
        return x.reshape(2, TOKENS, -1, WIDTH // HEADS).transpose(1, 2)


class SplitAttention(Attention):
    def __init__(self, source: Any) -> None:
        super().__init__()
        fused = source.c_attn
        self.q, self.k, self.v = map(linear, fused.weight.T.chunk(3), fused.bias.chunk(3))
        self.out = linear(source.c_proj.weight.T, source.c_proj.bias)

    def forward(self, x: Tensor) -> Any:
        v, k, q = (self.heads(layer(x)) for layer in (self.v, self.k, self.q))
        return self.out(self.attend(q, k, v).reshape(x.shape))


class FusedAttention(Attention):
    """With RoPE on neighbouring features, for which the rows of q and k are reordered."""

    base = 10000

    def __init__(self, source: Any) -> None:
        super().__init__()
        q, k = (
            x.weight.view(-1, 2, WIDTH // HEADS // 2, WIDTH).transpose(1, 2).flatten(0, 2)
            for x in (source.q_proj, source.k_proj)
        )
        self.qkv = linear(torch.cat([q, k, source.v_proj.weight]))
        self.out = linear(source.o_proj.weight)

    def rotated(self, x: Tensor) -> Tensor:
        size = x.shape[-1]
        angles = torch.arange(TOKENS)[:, None] / self.base ** (torch.arange(0, size, 2) / size)
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * (1j * angles).exp()).flatten(-2).to(x.dtype)

    def forward(self, x: Tensor) -> Any:
        q, k, v = map(self.heads, self.qkv(x).split([WIDTH, WIDTH // 2, WIDTH // 2], -1))
        return self.out(self.attend(self.rotated(q), self.rotated(k), v).reshape(x.shape))


class Gated(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.gate_up = linear(torch.cat([source.gate_proj.weight, source.up_proj.weight]))
        self.down, self.act = linear(source.down_proj.weight), functional.silu

    def forward(self, x: Tensor) -> Any:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(self.act(gate) * up)


class Block(nn.Module):
    adds_to_normed = False

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.norm1, self.mix, self.norm2, self.ff = layers

    def forward(self, x: Tensor) -> Any:
        x = x + self.mix(self.norm1(x))
        normed = self.norm2(x)
        return (normed if self.adds_to_normed else x) + self.ff(normed)


class Decoder(nn.Module):
    def __init__(self, blocks: list[Block], *ends: Any, flat: bool) -> None:
        super().__init__()
        self.blocks, self.flat = nn.Sequential(*blocks), flat
        self.tokens, self.positions, self.norm, self.head = copy.deepcopy(ends)

    def forward(self, ids: Tensor) -> Any:
        x = self.tokens(ids)
        if self.positions:
            x = x + self.positions(torch.arange(TOKENS, device=ids.device))
        x = self.blocks(x.flatten(0, 1) if self.flat else x)
        return self.head(self.norm(x)).view(*ids.shape, -1)


def gpt2(*, flat: bool = False) -> Models:
    config = transformers.GPT2Config(**SIZES, n_positions=TOKENS, bos_token_id=0, eos_token_id=0)
    model: Any = like_trained(transformers.GPT2LMHeadModel(config))
    body, blocks = model.transformer, []
    for each in copy.deepcopy(body.h):
        up, down = (linear(x.weight.T, x.bias) for x in (each.mlp.c_fc, each.mlp.c_proj))
        ff = nn.Sequential(up, nn.GELU("tanh"), down)
        blocks.append(Block(each.ln_1, SplitAttention(each.attn), each.ln_2, ff))
    return model, Decoder(blocks, body.wte, body.wpe, body.ln_f, model.lm_head, flat=flat), tokens()


def llama(*, flat: bool = False) -> Models:
    def norm(source: Any) -> nn.Module:
        layer = nn.RMSNorm(WIDTH, source.variance_epsilon)
        layer.load_state_dict(source.state_dict())
        return layer

    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=160)
    model: Any = like_trained(transformers.LlamaForCausalLM(config))
    blocks = [
        Block(
            norm(each.input_layernorm),
            FusedAttention(each.self_attn),
            norm(each.post_attention_layernorm),
            Gated(each.mlp),
        )
        for each in model.model.layers
    ]
    ends = model.model.embed_tokens, None, norm(model.model.norm), model.lm_head
    return model, Decoder(blocks, *ends, flat=flat), tokens()


class SequenceFirst(nn.Module):
    """BERT from torch's own layers."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.embed = source.embeddings
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, activation="gelu", layer_norm_eps=1e-12)
        self.encoder = nn.TransformerEncoder(layer, DEPTH, enable_nested_tensor=False)
        for ours, theirs in zip(self.encoder.layers, source.encoder.layer, strict=True):
            heads, mixed = theirs.attention.self, theirs.attention.output
            for name in ("weight", "bias"):
                parts = [getattr(x, name) for x in (heads.query, heads.key, heads.value)]
                setattr(ours.self_attn, f"in_proj_{name}", nn.Parameter(torch.cat(parts)))
            ours.self_attn.out_proj.load_state_dict(mixed.dense.state_dict())
            ours.linear1, ours.linear2 = theirs.intermediate.dense, theirs.output.dense
            ours.norm1, ours.norm2 = mixed.LayerNorm, theirs.output.LayerNorm

    def forward(self, ids: Tensor) -> Any:
        return self.encoder(self.embed(ids).transpose(0, 1)).transpose(0, 1)


def bert() -> Models:
    config = transformers.BertConfig(**SIZES, intermediate_size=2 * WIDTH)
    model = like_trained(transformers.BertModel(config, add_pooling_layer=False))
    return model, SequenceFirst(copy.deepcopy(model)), tokens()


def conv_and_norm(source: Any, folded: bool) -> tuple[nn.Module, nn.Module]:
    conv, norm = source.convolution, source.normalization
    return (nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()) if folded else (conv, norm)


class Residual(nn.Module):
    """One ReLU is called twice, and it and the sum work in place."""

    adds_last = False

    def __init__(self, source: Any, folded: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_and_norm(source.layer[0], folded)
        self.conv2, self.bn2 = conv_and_norm(source.layer[1], folded)
        shortcut = conv_and_norm(source.shortcut, folded) if source.shortcut.state_dict() else ()
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Any:
        skip = self.shortcut(x)
        x = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(x) + skip if self.adds_last else self.relu(x.add_(skip))


def resnet(*, folded: bool = False) -> Models:
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[2, 2], layer_type="basic"
    )
    config.num_labels = 10
    model: Any = like_trained(transformers.ResNetForImageClassification(config))
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.momentum = 1.0
    # With statistics that fit the data, train mode changes little.
    model.train()(torch.randn(16, 3, 32, 32))
    source = copy.deepcopy(model.eval())
    stages = source.resnet.encoder.stages
    layers = nn.Sequential(
        *conv_and_norm(source.resnet.embedder.embedder, folded),
        *(nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        nn.Sequential(*(Residual(x, folded) for stage in stages for x in stage.layers)),
        *(nn.AdaptiveAvgPool2d(1), *source.classifier),
    )
    return model, layers, torch.randn(4, 3, 32, 32)


def swap_halves(layer: Any) -> None:
    layer.weight.data = layer.weight.data.roll(len(layer.weight) // 2, 0)


_DECODER_BUGS = {
    "eps": Bug("blocks.1.norm2", setting(eps=1e-4), subtle=True),
    "transposed": Bug("blocks.1.mix.out", transpose),
    "no_scale": Bug("blocks.1.mix", setting(scale=1.0)),
    "mask_off_by_one": Bug("blocks.1.mix", setting(lookahead=1)),
    "residual": Bug("blocks.1", setting(adds_to_normed=True)),
}
_GPT2_BUGS = _DECODER_BUGS | {
    "eps": Bug("blocks.1.norm2", setting(eps=1e-6), subtle=True),
    "gelu": Bug("blocks.1.ff.1", setting(approximate="none"), subtle=True),
    "no_bias": Bug("blocks.1.ff.2", setting(bias=None)),
    "transposed_key": Bug("blocks.1.mix.k", transpose),
    "swapped": Bug("blocks.1.mix", swap("k", "v"), ("blocks.1.mix.v", "blocks.1.mix.k")),
}
_LLAMA_BUGS = _DECODER_BUGS | {
    "rope_base": Bug("blocks.1.mix", setting(base=500000)),
    "activation": Bug("blocks.1.ff", setting(act=functional.gelu)),
    "gate_for_up": Bug("blocks.1.ff.gate_up", swap_halves),
}
_LAYER = "encoder.layers.1"
_BERT_BUGS = {
    "eps": Bug(f"{_LAYER}.norm1", setting(eps=1e-5), subtle=True),
    "relu": Bug(_LAYER, setting(activation=functional.relu)),
    "no_bias": Bug(f"{_LAYER}.linear1", setting(bias=None)),
    "transposed": Bug(f"{_LAYER}.self_attn.out_proj", transpose, (f"{_LAYER}.self_attn",)),
    "batch_first": Bug(f"{_LAYER}.self_attn", setting(batch_first=True)),
    "norm_first": Bug(_LAYER, setting(norm_first=True)),
}
_FOLDED_BUGS = {
    "padding": Bug("4.1.conv2", setting(padding_mode="reflect")),
    "residual": Bug("4.1", setting(adds_last=True)),
}
_RESNET_BUGS = _FOLDED_BUGS | {
    "eps": Bug("4.1.bn1", setting(eps=1e-6), subtle=True),
    "train_mode": Bug("4.1.bn1", nn.Module.train),
}
FAMILIES = (
    Family("gpt2 split", gpt2, _GPT2_BUGS),
    Family("gpt2 flattened", partial(gpt2, flat=True), _GPT2_BUGS),
    Family("llama fused", llama, _LLAMA_BUGS),
    Family("bert sequence-first", bert, _BERT_BUGS),
    Family("resnet in place", resnet, _RESNET_BUGS),
    Family("resnet folded", partial(resnet, folded=True), _FOLDED_BUGS),
)
