"""Models of Transformers, PEFT and Accelerate, and the files that those libraries write."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

import pyhookext as hx
from tests.checkpoints.making import assert_refused, assert_same, net, scrambled, small

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_transformers_folder_both_ways(tmp_path):
    config = GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=50, n_positions=8)
    source = GPT2LMHeadModel(config)
    source.save_pretrained(tmp_path / "a", max_shard_size="4KB")
    assert (tmp_path / "a/model.safetensors.index.json").exists()
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    hx.load_checkpoint(model, tmp_path / "a")
    assert_same(model, source)
    assert model.lm_head.weight is model.transformer.wte.weight

    older = {**source.state_dict(), "transformer.h.0.attn.bias": torch.ones(1)}
    assert "Ignored, as the model asks" in str(hx.load_checkpoint(model, older))

    base = GPT2Model(config)
    assert "'transformer.'" in str(hx.load_checkpoint(base, tmp_path / "a"))
    assert_same(base, source.transformer)

    hx.save_checkpoint(model, tmp_path / "b/model.safetensors")
    config.save_pretrained(tmp_path / "b")
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / "b"), source)


def vit(kind=transformers.ViTModel):
    return scrambled(kind(transformers.ViTConfig(**SIZES, image_size=4, patch_size=2)))


def mixtral():
    """More than ten experts, whose names do not sort as their numbers do."""
    sizes = {**SIZES, "vocab_size": 9, "num_key_value_heads": 2, "num_local_experts": 12}
    return scrambled(transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)))


def classifier():
    return vit(transformers.ViTForImageClassification)


@pytest.mark.parametrize("build", [vit, classifier, mixtral])
def test_keys_that_were_converted_on_saving(build, tmp_path):
    source = build()
    source.save_pretrained(tmp_path)
    assert set(hx.read_checkpoint(tmp_path).state_dict) != set(source.state_dict())
    for wrap in (lambda model: model, nn.DataParallel, lambda model: net(backbone=model)):
        model = build()
        assert "Converted the keys" in str(hx.load_checkpoint(wrap(model).cpu(), tmp_path))
        assert_same(model, source)
    assert hx.load_checkpoint(build(), source.state_dict()).notes == []


def test_a_conversion_that_fails_names_the_way_out(tmp_path):
    mixtral().save_pretrained(tmp_path)
    state = hx.read_checkpoint(tmp_path).state_dict
    del state[next(key for key in state if "experts.3." in key)]
    assert "strict=False" not in assert_refused(mixtral(), state, "from_pretrained")


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["encoder.0"], modules_to_save=["head"], use_dora=True),
        peft.IA3Config(target_modules=["0"], feedforward_modules=[], modules_to_save=["head"]),
    ],
)
@pytest.mark.parametrize("name", ["default", "other"])
def test_adapter_with_a_saved_head(config, name, tmp_path):
    base, x = small().eval(), torch.randn(3, 3)
    source = peft.get_peft_model(copy.deepcopy(base), config, name).eval()
    for parameter in source.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    source.save_pretrained(tmp_path)
    folder = tmp_path if name == "default" else tmp_path / name
    model = peft.get_peft_model(small(), config, name).eval()
    assert not hx.load_checkpoint(model, base.state_dict(), strict=False).unexpected
    assert_refused(model, folder, "It is an adapter")
    assert not hx.load_checkpoint(nn.DataParallel(model).cpu(), folder, strict=False).unexpected
    assert_same(model, source)
    assert torch.equal(model(x), source(x))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_was_saved_with_its_embeddings(tmp_path):
    base, config = mixtral(), peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"])
    source, model = (peft.get_peft_model(copy.deepcopy(base), config) for _ in range(2))
    source.save_pretrained(tmp_path)
    assert_refused(model, tmp_path, "It is an adapter")
    hx.load_checkpoint(model, tmp_path, strict=False)
    assert_same(model, source)


def test_an_offloaded_model_is_refused(tmp_path):
    cpu, x = torch.device("cpu"), torch.randn(3, 3)
    for model in (
        accelerate.cpu_offload(small(), cpu),
        accelerate.disk_offload(small(), tmp_path, cpu),
    ):
        before = model.eval()(x)
        with pytest.raises(hx.Error, match="before offloading"):
            hx.load_checkpoint(model, small().state_dict())
        assert torch.equal(model(x), before)
