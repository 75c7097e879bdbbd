"""Passes run whole unless the user says otherwise."""

import functools

import pytest
import torch
import transformers
from torch import nn

import pyhookext as hx
from pyhookext.errors import Notice
from tests.replicas import HARDWARE, Machine
from tests.store.making import (
    IGNORING_THE_HINT,
    Tagger,
    assert_rows,
    collect_texts,
    count_calls,
    kept_tokens,
    outputs,
    texts,
)

# A batch's value says how many more times a model goes round: none in the first batches.
BATCHES = [torch.full((2, 3), float(rounds)) for rounds in (0, 0, 2, 0, 1, 0)]


class Parts(nn.Module):
    """`forward` is one of the functions below. The collected layer is h.0."""

    def __init__(self):
        super().__init__()
        self.h = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        self.between, self.head = nn.Tanh(), nn.Linear(3, 1)


def model_of(forward):
    return type("Model", (Parts,), {"forward": forward})()


def assert_calls(store, expected):
    calls = store.calls("h.0")
    assert len(calls) == max(map(len, expected))
    for call, rows in enumerate(calls):
        numbers = [number for number, each in enumerate(expected) if len(each) > call]
        samples = torch.tensor([[2 * number, 2 * number + 1] for number in numbers]).flatten()
        assert_rows(rows, (torch.cat([expected[n][call] for n in numbers]), samples, None))


def loop(self, x):
    for block in self.h:
        x = block(x)
    return self.head(x)


def twice(self, x):
    return self.head(self.h[0](self.between(self.h[0](x))))


def catching(self, x):
    try:
        x = self.h[0](x)
    except Exception:
        x = x * 0
    return self.head(x)


@pytest.mark.parametrize("forward", [loop, twice, catching])
def test_stops_after_the_first_pass(tmp_path, forward):
    model = model_of(forward)
    expected, head_calls = outputs(model, "h.0", BATCHES), count_calls(model.head)
    assert_calls(hx.collect(model, BATCHES, "h.0", tmp_path, stop_early=True), expected)
    assert len(head_calls) == 1


def branch(self, x):
    y = self.between(self.h[0](x))
    return self.h[0](y) if x.any() else y


def rounds(self, x):
    for _ in range(1 + int(x[0, 0])):
        for block in self.h:
            x = block(x)


def again_if_any(forward):
    return functools.wraps(forward)(
        lambda self, x: (forward(self, x), x.any() and forward(self, x))
    )


@IGNORING_THE_HINT
@pytest.mark.parametrize("forward", [branch, rounds, again_if_any(loop)])
def test_call_that_only_some_batches_make_is_kept(tmp_path, forward):
    model = model_of(forward)
    expected = outputs(model, "h.0", BATCHES)
    assert len(expected[2]) > len(expected[0])
    assert_calls(hx.collect(model, BATCHES, "h.0", tmp_path), expected)


def test_layer_that_calls_itself(tmp_path):
    class Recursive(nn.Module):
        def forward(self, x):
            return self(x - 1) + 1 if x.any() else x

    model = nn.Sequential(Recursive(), nn.Tanh())
    with pytest.warns(Notice, match="whole forward passes"):
        assert len(hx.collect(model, BATCHES, "0", tmp_path).calls("0")) == 3


def test_call_from_a_hook_is_kept(tmp_path):
    model = model_of(loop)
    model.head.register_forward_hook(lambda _, args, __: model.h[0](args[0]))
    with pytest.warns(Notice, match="whole forward passes"):
        assert_calls(hx.collect(model, BATCHES, "h.0", tmp_path), outputs(model, "h.0", BATCHES))


def test_what_stopping_would_save_is_said_once(tmp_path):
    model = model_of(loop)
    with pytest.warns(Notice, match=r"stop_early=True .* save about \d+%") as notices:
        hx.collect(model, BATCHES, "h.0", tmp_path / "first")
    assert len(notices) == 1
    assert hx.collect(model, BATCHES, "head", tmp_path / "last").finished


@pytest.mark.parametrize(("stop_early", "whole_passes"), [(True, 1), (False, len(BATCHES))])
def test_user_decides(tmp_path, stop_early, whole_passes):
    model, options = model_of(loop), {"stop_early": stop_early, "batch_dim": 0}
    expected, head_calls = outputs(model, "h.0", BATCHES), count_calls(model.head)
    assert_calls(hx.collect(model, BATCHES, "h.0", tmp_path, **options), expected)
    assert len(head_calls) == whole_passes


def swallowing(self, x):
    try:
        return self.head(self.h[0](x))
    except BaseException:
        return None


def rewrapping(self, x):
    try:
        return self.head(self.h[0](x))
    except BaseException as error:
        raise RuntimeError("the layer failed") from error


@pytest.mark.parametrize("forward", [swallowing, rewrapping])
def test_model_that_catches_everything(tmp_path, forward):
    model = model_of(forward)
    with pytest.warns(Notice, match="does not let them be stopped"):
        store = hx.collect(model, BATCHES, "h.0", tmp_path, stop_early=True)
    assert_calls(store, outputs(model, "h.0", BATCHES))


def test_stops_at_an_input_before_the_layer_runs(tmp_path):
    model = Tagger()
    inner_calls = count_calls(model.h[2][0])
    store = collect_texts(tmp_path, model=model, layers="h.2", at="input", stop_early=True)
    assert_rows(store["h.2"], kept_tokens(texts(), "h.1"))
    assert len(inner_calls) == 1


@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize("size", [1, 5])
def test_data_parallel(tmp_path, monkeypatch, hardware, size):
    model, batches = Tagger(), texts(size=size)
    expected, pool_calls = kept_tokens(batches), count_calls(model.pool)
    wrapper = Machine(hardware, monkeypatch).wrap(model, [0, 1])
    rows = collect_texts(tmp_path, batches, wrapper, stop_early=True)["h.1"]
    torch.testing.assert_close((rows[:], rows.samples, rows.tokens), expected)
    assert len(pool_calls) == min(size, 2)


def test_error_in_one_replica_is_not_hidden_by_the_stop_of_another(tmp_path, monkeypatch):
    batches = texts(size=4)
    batches[3]["ids"][3, 0] = 99
    wrapper = Machine("cpu", monkeypatch).wrap(Tagger(), [0, 1])
    with pytest.raises(IndexError, match="replica 1"):
        collect_texts(tmp_path, batches, wrapper, stop_early=True)


@pytest.mark.slow
def test_compiled_model(tmp_path):
    batches = texts(9)[::3]
    model = torch.compile(Tagger(), backend="aot_eager", fullgraph=True)
    assert_rows(
        collect_texts(tmp_path, batches, model, stop_early=True)["h.1"], kept_tokens(batches)
    )
    assert model(**batches[0]).shape == (3, 2)
    # The wrapper is no part of the recipe.
    assert collect_texts(tmp_path, batches).finished


@pytest.mark.parametrize(
    ("kind", "layer", "last"),
    [
        ("gpt2", "h.0.attn.c_proj", "ln_f"),
        ("llama", "layers.0.mlp", "norm"),
        ("bert", "encoder.layer.0", "pooler"),
    ],
)
def test_transformers(tmp_path, kind, layer, last):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=8)
    model = transformers.AutoModel.from_config(config)
    batches = [{"input_ids": each.pop("ids"), **each} for each in texts(3)]
    expected = kept_tokens(batches, layer, model)
    last_calls = count_calls(model.get_submodule(last))
    assert_rows(collect_texts(tmp_path, batches, model, layer, stop_early=True)[layer], expected)
    assert len(last_calls) == 1
