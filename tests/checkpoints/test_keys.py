"""Matching a checkpoint's keys to a model's."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import pyhookext as hx
from tests.checkpoints import making
from tests.checkpoints.making import (
    assert_refused,
    assert_same,
    net,
    prefixed,
    saved,
    scrambled,
    small,
)

WRAPPERS = [nn.DataParallel, lambda m: torch.compile(m, backend="eager"), checkpoint_wrapper]
# Torch does not compile one module twice.
stacks = st.lists(st.integers(0, 2), max_size=3).filter(lambda stack: stack.count(1) < 2)


def with_real_module():
    """Every key of the child named `module` has a twin outside it."""
    inner = net(head=nn.Linear(4, 2), module=nn.Linear(4, 2))
    return scrambled(net(encoder=small().encoder, head=nn.Linear(4, 2), module=inner))


def wrapped(model, outside, middle, leaf):
    def wrap(module, stack):
        for index in stack:
            module = WRAPPERS[index](module)
        return module

    model.encoder[1] = wrap(model.encoder[1], leaf)
    model.encoder = wrap(model.encoder, middle)
    return wrap(model, outside).cpu()


@given(
    build=st.sampled_from([small, with_real_module]),
    before=st.tuples(stacks, stacks, stacks),
    after=st.tuples(stacks, stacks, stacks),
    way=st.sampled_from(["torch", "ours.pt", "ours.safetensors", "remap"]),
)
def test_any_wrappers_load_into_any_others(build, before, after, way, tmp_path):
    source, model = build(), build()
    expected, tensors = making.copied(source), model.state_dict()
    source, model = wrapped(source, *before), wrapped(model, *after)
    tensors = dict(zip(tensors, model.state_dict().values(), strict=True))
    if way == "remap":
        with hx.remap_on_load(model):
            model.load_state_dict(source.state_dict())
    else:
        if way == "torch":
            torch.save(source.state_dict(), tmp_path / way)
        else:
            hx.save_checkpoint(source, tmp_path / way)
        assert_same(hx.read_checkpoint(tmp_path / way).state_dict, expected)
        assert hx.load_checkpoint(model, tmp_path / way).loaded == list(model.state_dict())
    assert_same(tensors, expected)


@pytest.mark.parametrize(
    "segment", ["module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"]
)
def test_wrapper_in_the_middle(segment):
    source, model = small(), small()
    state = {
        k.replace("encoder.", f"encoder.{segment}."): v for k, v in source.state_dict().items()
    }
    report = hx.load_checkpoint(model, state)
    assert_same(model, source)
    assert report.renamed[f"encoder.{segment}.0.weight"] == "encoder.0.weight"
    assert f"encoder.{segment}.* -> encoder.* (7 keys)" in str(report)
    assert_same(hx.read_checkpoint(io.BytesIO(saved(state))).state_dict, source)


def test_only_child_named_module_survives(tmp_path):
    source, model = net(module=small()), net(module=small())
    hx.load_checkpoint(model, nn.DataParallel(source).cpu().state_dict())
    assert_same(model, source)
    hx.save_checkpoint(nn.DataParallel(source).cpu(), tmp_path / "a.pt")
    assert_same(torch.load(tmp_path / "a.pt"), source)
    assert_same(hx.read_checkpoint(tmp_path / "a.pt").state_dict, source)
    assert hx.unwrap(source) is source


def test_part_of_a_model_with_a_real_module():
    model, weight = with_real_module(), torch.randn(2, 4)
    report = hx.load_checkpoint(model, {"module.head.weight": weight, "x": weight}, strict=False)
    assert report.loaded == ["module.head.weight"]


def test_only_whole_segments_are_edited():
    def build(name):
        inner = net(aux_head=nn.Linear(2, 2), head=nn.Linear(2, 2))
        return net(**{name: inner}, submodule=nn.Linear(2, 2), header=nn.Linear(2, 2))

    source, model = build("head"), build("top")
    state = prefixed("module.", source.state_dict())
    assert_same(hx.read_checkpoint(io.BytesIO(saved(state))).state_dict, source)
    hx.load_checkpoint(model, state, rename={"head": "top"})
    assert_same(model.top, source.head)
    assert_same(model.header, source.header)


@pytest.mark.parametrize("prefix", ["model.", "base_model.model.", "module.net._orig_mod."])
def test_prefix_on_either_side(prefix):
    source, model = small(), small()
    report = hx.load_checkpoint(model, prefixed(prefix, source.state_dict()))
    assert_same(model, source)
    assert f"{prefix}* -> *" in str(report)
    assert "Removed the prefix" in str(report)

    outer = model = small()
    for name in reversed(prefix.split(".")[:-1]):
        outer = net(**{name: outer})
    assert "Added the prefix" in str(hx.load_checkpoint(outer, source.state_dict()))
    assert_same(model, source)


def test_prefixes_that_fit_equally():
    student, teacher, model = small(), small(), small()
    state = net(student=student, teacher=teacher).state_dict()
    with pytest.raises(hx.Error, match=r"'student\.', 'teacher\.' fit equally.*key='student'"):
        hx.load_checkpoint(model, state, strict=False)
    hx.load_checkpoint(model, {"state_dict": state}, key="teacher")
    assert_same(model, teacher)
    hx.load_checkpoint(model, state, rename={"student.": "", "teacher.": None})
    assert_same(model, student)

    pair = net(student=small(), teacher=small())
    with pytest.raises(hx.Error, match=r"'student\.', 'teacher\.' fit equally.*rename="):
        hx.load_checkpoint(pair, student.state_dict(), strict=False)
    hx.load_checkpoint(pair, student.state_dict(), strict=False, rename={"": "teacher"})
    assert_same(pair.teacher, student)


def test_shapes_decide_between_prefixes():
    pair, model = net(teacher=nn.Linear(9, 2), student=nn.Linear(3, 2)), nn.Linear(3, 2)
    report = hx.load_checkpoint(model, pair.state_dict(), strict=False)
    assert_same(model, pair.student)
    assert report.unexpected == ["teacher.weight", "teacher.bias"]


@pytest.mark.parametrize("names", [("model", "critic"), ("model", "ema"), ("actor", "critic")])
@pytest.mark.parametrize("as_prefixes", [False, True])
def test_a_resized_head_does_not_let_another_network_in(names, as_prefixes):
    def build(outputs):
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, outputs))

    saved_ones = dict(zip(names, (build(10), build(1)), strict=True))
    nested = {name: each.state_dict() for name, each in saved_ones.items()}
    state, model = net(**saved_ones).state_dict() if as_prefixes else nested, build(1)
    assert_refused(model, state, f"'{names[1]}", strict=False)
    hx.load_checkpoint(model, state, key=names[1])
    assert_same(model, saved_ones[names[1]])


def test_keep_wrappers():
    state = nn.DataParallel(net(skip=net(module=small()), head=small())).cpu().state_dict()
    guessed = hx.read_checkpoint(io.BytesIO(saved(state)))
    assert guessed.assumed_wrappers == ["module.skip.module", "module"]
    assert "keep_wrappers" in repr(guessed)
    kept = hx.read_checkpoint(io.BytesIO(saved(state)), keep_wrappers=True)
    assert_same(kept.state_dict, state)
    assert (kept.assumed_wrappers, dict(kept.state_dict._metadata)) == ([], state._metadata)


def test_exact_keys_beat_a_prefix():
    source, model = small(), small()
    state = {**prefixed("ema.", small().state_dict()), **source.state_dict()}
    hx.load_checkpoint(model, state, strict=False)
    assert_same(model, source)


def test_two_keys_for_one_name():
    state = small().state_dict()
    twice = {**state, "_orig_mod.head.bias": torch.zeros(2)}
    with pytest.raises(hx.Error, match=r"'head\.bias', '_orig_mod\.head\.bias' all become"):
        hx.read_checkpoint(io.BytesIO(saved(twice)))
    with pytest.raises(hx.Error, match=r"'head\.bias', 'module\.head\.bias' all become"):
        hx.load_checkpoint(small(), {**state, "module.head.bias": torch.zeros(2)}, strict=False)
    with pytest.raises(hx.Error, match=r"'encoder\.0\.bias', 'encoder\.1\.bias' all become"):
        hx.load_checkpoint(small(), state, rename={"encoder.1": "encoder.0"}, strict=False)


@pytest.mark.parametrize(
    "state",
    [
        prefixed("other.", nn.Linear(4, 2).state_dict()),
        {**{f"x{i}.w": torch.zeros(1) for i in range(9)}, "aux.head.bias": torch.zeros(2)},
    ],
)
def test_nothing_matches(state):
    with pytest.raises(hx.Error, match="no key that matches"):
        hx.load_checkpoint(small(), state, strict=False)


@pytest.mark.parametrize("key", ["_flat_param", "_fsdp_wrapped_module.flat_param_0"])
def test_fsdp_shard(key):
    with pytest.raises(hx.Error, match="FSDP shard"):
        hx.load_checkpoint(
            small(), {key: torch.zeros(9), "head.bias": torch.zeros(2)}, strict=False
        )


def with_lora():
    """Laid out as PEFT does it."""
    model = small()
    adapters = {name: net(default=nn.Linear(4, 4, bias=False)) for name in ("lora_A", "lora_B")}
    model.head = net(base_layer=model.head, **adapters)
    return net(base_model=net(model=model))


def test_adapters():
    source, model = with_lora(), with_lora()
    adapter = {k.replace(".default", ""): v for k, v in source.state_dict().items() if "lora" in k}
    with pytest.raises(hx.Error, match=r"only an adapter.*PeftModel"):
        hx.load_checkpoint(small(), adapter, strict=False)

    base = small()
    hx.load_checkpoint(base, source.state_dict(), strict=False)
    assert len(hx.load_checkpoint(model, base.state_dict(), strict=False).missing) == 2
    hx.load_checkpoint(model, adapter, strict=False)
    assert_same(model, source)


class Versioned(nn.Module):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_metadata_moves_with_the_keys(wrap):
    def build(name):
        model = Versioned()
        model.add_module(name, Versioned())
        model.empty, getattr(model, name).body = Versioned(), small()
        return model

    state = net(model=wrap(build("old"))).cpu().state_dict()
    model = build("new")
    hx.load_checkpoint(wrap(model), state, rename={"model.old": "model.new"})
    assert (model.seen, model.new.seen, model.empty.seen) == (7, 7, 7)
    hx.load_checkpoint(model, dict(state), rename={"model.old": "model.new"})
    assert (model.seen, model.new.seen, model.empty.seen) == (None, None, None)

    plain = build("old")
    ckpt = hx.read_checkpoint(io.BytesIO(saved(wrap(plain).cpu().state_dict())))
    assert dict(ckpt.state_dict._metadata) == dict(plain.state_dict()._metadata)
    assert not hasattr(hx.read_checkpoint(io.BytesIO(saved(dict(state)))).state_dict, "_metadata")


def test_batch_norm_needs_its_counter_only_if_the_file_is_new_enough():
    state = nn.DataParallel(small()).cpu().state_dict()
    del state["module.encoder.1.num_batches_tracked"]
    with pytest.raises(hx.Error, match="num_batches_tracked"):
        hx.load_checkpoint(small(), state)
    assert hx.load_checkpoint(small(), dict(state)).missing == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("nested", [False, True])
def test_weight_norm(order, nested):
    kinds = [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm][::order]
    layers = [scrambled(kind(nn.Linear(3, 2))) for kind in kinds]
    source, model = (net(fc=layer) if nested else layer for layer in layers)
    hx.load_checkpoint(model, prefixed("module.", source.state_dict()))
    x = torch.randn(4, 3)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("names", [("params", "params_ema"), ("model", "ema"), ("G", "G_ema")])
def test_plain_weights_before_averaged_ones(names):
    plain, averaged, model = small(), small(), small()
    data = saved({names[1]: averaged.state_dict(), names[0]: plain.state_dict()})
    ckpt = hx.read_checkpoint(io.BytesIO(data))
    assert (ckpt.key, ckpt.candidates, list(ckpt.extras)) == (names[0], [names[1]], [names[1]])
    report = hx.load_checkpoint(model, io.BytesIO(data))
    assert_same(model, plain)
    assert all(repr(name) in str(report) for name in names)
    hx.load_checkpoint(model, io.BytesIO(data), key=names[1])
    assert_same(model, averaged)
    with pytest.raises(KeyError, match=f"'typo'.*{names[1]}"):
        hx.read_checkpoint(io.BytesIO(data), key="typo")


def test_the_model_picks_among_several():
    source, critic = small(), nn.Linear(3, 1)
    model = nn.Linear(3, 1)
    state = {"nets": {"generator": source.state_dict(), "critic": critic.state_dict()}}
    assert hx.load_checkpoint(model, state).key == "nets.critic"
    assert_same(model, critic)
    assert hx.load_checkpoint(small(), state, key=("nets", "generator")).key == "nets.generator"

    both = net(generator=small(), critic=nn.Linear(3, 1))
    hx.load_checkpoint(both, state)
    assert_same(both, net(generator=source, critic=critic))

    with pytest.raises(hx.Error, match="'student', 'teacher' fit equally"):
        hx.load_checkpoint(
            small(), {"student": source.state_dict(), "teacher": small().state_dict()}
        )


def test_weights_in_a_list_or_beside_other_values():
    source = small()
    ckpt = hx.read_checkpoint(io.BytesIO(saved([5, source.state_dict()])))
    assert (ckpt.key, ckpt.extras) == ("1", {0: 5})
    ckpt = hx.read_checkpoint(io.BytesIO(saved({**source.state_dict(), "epoch": 5})))
    assert (ckpt.key, ckpt.extras) == ("", {"epoch": 5})
    assert_same(ckpt.state_dict, source)
    ckpt = hx.read_checkpoint(io.BytesIO(saved({"rng": torch.get_rng_state(), "a": source})))
    assert (ckpt.key, ckpt.candidates, list(ckpt.extras)) == ("a", [], ["rng"])
