"""Transformers' own models, in the set-ups that people train them in."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import pyhookext as hx
from tests.support import ALL_ATS

pytestmark = pytest.mark.slow


def gpt2():
    import transformers

    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        **sizes, **dropouts, use_cache=False, attn_implementation="eager"
    )
    return transformers.GPT2LMHeadModel(config).double().train()


def whole(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager")


def checkpointed(reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    return prepare


def wrapped_blocks(model):
    blocks = model.transformer.h
    for place, block in enumerate(blocks):
        blocks[place] = whole(checkpoint_wrapper(block))
    return model


SET_UPS = {
    "compiled": whole,
    "reentrant": checkpointed(True),
    "checkpoints inside the graph": lambda model: whole(checkpointed(False)(model)),
    "compiled checkpoint wrappers": wrapped_blocks,
}


def figures(model, tokens):
    with hx.watch(model, [None, "transformer.h.*"], at=ALL_ATS) as mon:
        model(tokens).logits.square().sum().backward()
    return {
        (name, at): (stats.count, stats.l1, stats.l2)
        for at in ALL_ATS
        for name, stats in mon.at(at).items()
    }


@pytest.mark.parametrize("set_up", SET_UPS)
def test_equal_to_the_plain_model(set_up):
    torch.compiler.reset()
    model, tokens = gpt2(), torch.randint(50, (2, 8))
    found = figures(SET_UPS[set_up](copy.deepcopy(model)), tokens)
    torch.testing.assert_close(found, figures(model, tokens))
