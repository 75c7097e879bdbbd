"""`rename` and `transform`."""

import copy

import pytest
import torch
from torch import nn

import pyhookext as hx
from pyhookext.errors import Notice
from tests.checkpoints.making import assert_refused, assert_same, net, prefixed, small, trained


@pytest.mark.parametrize(
    "rename",
    [
        {"body.": "encoder.", "body.9": "head"},
        {"module.body": "encoder", "module.body.9": "head"},
        lambda key: key.replace("body.9", "head").replace("body", "encoder"),
    ],
)
def test_rename(rename):
    source, model = small(), small()
    state = prefixed("module.body.", source.encoder.state_dict())
    state |= prefixed("module.body.9.", source.head.state_dict())
    assert (
        hx.load_checkpoint(model, state, rename=rename).renamed["module.body.9.bias"] == "head.bias"
    )
    assert_same(model, source)


@pytest.mark.parametrize("rename", ["head", {"head": 1}, lambda key: 1])
def test_bad_rename(rename):
    with pytest.raises(TypeError, match="Expected rename"):
        hx.load_checkpoint(small(), small().state_dict(), rename=rename)


def test_a_rename_that_matches_nothing_is_named():
    model, state = small(), small().state_dict()
    rename = {"head": "head", "h.*.attn": "mix", "enc": None}
    assert "rename's 'h.*.attn', 'enc'." in str(hx.load_checkpoint(model, state, rename=rename))
    assert "changed no key" in str(hx.load_checkpoint(model, state, rename=lambda key: key))
    assert_refused(model.head, state, "rename's 'typo'", rename={"typo": None})
    with hx.remap_on_load(model, rename=rename), pytest.warns(Notice, match="'enc'"):
        model.load_state_dict(state)


def test_strict_false_is_advised_only_where_no_weight_stays_random_by_accident():
    model, state = small(), small().state_dict()
    assert_refused(model, {**state, "aux.weight": torch.ones(1)}, "strict=False")
    assert_refused(model, state, "that you dropped, pass strict=False", rename={"head": None})
    for options in ({"rename": {"head": "top"}}, {"transform": lambda k, t: t.unsqueeze(0)}):
        assert "strict=False" not in assert_refused(model, state, "does not fit", **options)
    del state["head.bias"]
    assert "strict=False" not in assert_refused(model, state, "Missing")


def test_transform_transposes_splits_and_drops():
    fused, out, seen = torch.randn(4, 3), torch.randn(2, 5), []
    state = {"attn.qk.weight": fused, "attn.out.weight": out, "attn.mask": torch.ones(1)}
    model = net(**{name: nn.Linear(3, 2, False) for name in "qk"}, out=nn.Linear(2, 5, False))

    def transform(key, tensor):
        seen.append(key)
        if key == "qk.weight":
            return dict(zip(["q.weight", "k.weight"], tensor.chunk(2), strict=True))
        return None if key == "mask" else tensor.T

    both = {"model": prefixed("module.", state), "ema": {k: v + 1 for k, v in state.items()}}
    report = hx.load_checkpoint(model, both, rename={"attn": ""}, transform=transform)
    assert seen == ["qk.weight", "out.weight", "mask"]
    assert_same(model, {"q.weight": fused[:2], "k.weight": fused[2:], "out.weight": out.T})
    assert "Dropped by rename or transform: 'module.attn.mask'" in str(report)


def test_shapes_that_fit_when_transposed_warn_of_square_weights():
    model = net(up=nn.Linear(2, 3), mix=nn.Linear(3, 3))
    state = {key: tensor.t() for key, tensor in model.state_dict().items()}
    warning = r"Square weights, such as 'mix.weight', would pass unnoticed.*transform=.*hx.compare"
    assert_refused(model, state, warning)
    conv = nn.Conv2d(2, 5, 3, bias=False)
    assert_refused(conv, {"weight": torch.ones(3, 3, 2, 5)}, "only when transposed. Square")
    assert "transposed" not in assert_refused(conv, {"weight": torch.ones(4, 2, 3, 3)}, "shape")


def test_transform_does_not_choose_among_equals():
    state = {name: {"old.w": torch.randn(1, 1)} for name in ("student", "teacher")}
    model = nn.Linear(1, 1, bias=False)
    assert_refused(model, state, "fit equally", transform=lambda _, tensor: {"weight": tensor})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ("x", "Expected transform"),
        (lambda key, tensor: key, "found str"),
        (lambda key, tensor: {"head.bias": tensor}, "all become 'head.bias'"),
        (lambda key, tensor: {"a": tensor, "b": tensor}, "twice"),
    ],
)
def test_bad_transform(transform, message):
    assert_refused(small(), small().state_dict(), message, transform=transform)


def test_optimizer_state_is_not_taken_for_transformed_weights():
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    state = {"model": source.state_dict(), "optimizer": trained(source).state_dict()}
    options = {"optimizer": trained(model), "transform": lambda _, tensor: tensor.t()}
    assert_refused(model, state, "before it was transformed", **options)
    in_place = options | {"transform": lambda _, tensor: tensor.neg_()}
    assert_refused(model, copy.deepcopy(state), "before it was transformed", **in_place)
    hx.load_checkpoint(model, state, **options | {"transform": lambda _, tensor: tensor})
    assert_same(model, source)
