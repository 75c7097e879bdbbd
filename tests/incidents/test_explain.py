import inspect
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyhookext as hx
from tests.incidents.making import BATCH, Net, assert_identical, batch
from tests.support import ROOT, Apply, hook_count

ROW = (torch.arange(BATCH) == 5)[:, None]


def explained(model, x=None, y=None):
    given = batch()
    x, y = (new if old is None else old for old, new in zip((x, y), given, strict=True))
    return hx.explain(model, lambda: F.mse_loss(model(x).float(), y).backward())


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, each in enumerate(lines) if text in each)


def logarithm(x):
    positive = x.abs() + 1
    return torch.where(ROW, -positive, positive).log()


def root_at_zero(x):
    return (x.square() * ~ROW).sqrt()


def discarded_branch(x):
    shifted = torch.where(ROW, x * 0, x + 2)
    return torch.where(shifted > 0, 1 / shifted, 0)


def in_place_on_a_view(x):
    x = x + 2
    x[5, :3].div_(0)
    return x.T.contiguous().T


def masked_row(x):
    masked = x.masked_fill(ROW | (torch.arange(16) > 7), -math.inf)
    return masked.softmax(-1)


def after_a_harmless_nan(x):
    harmless = torch.full_like(x, -1).sqrt().nan_to_num()
    return harmless + (x + 200 * ROW).exp()


def beside_a_mask(x):
    mask = torch.zeros(16).masked_fill(torch.arange(16) > 7, -math.inf)
    spoilt = (x + 2 - 4 * ROW).sqrt()
    return (spoilt + mask).softmax(-1)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ~ROW


@pytest.mark.parametrize(
    ("function", "phase", "op", "text"),
    [
        (logarithm, "forward", "log", ".log()"),
        (root_at_zero, "backward", "sqrt_backward", ".sqrt()"),
        (discarded_branch, "forward", "reciprocal", "1 / shifted"),
        (in_place_on_a_view, "forward", "div_", "div_"),
        (masked_row, "forward", "softmax", "softmax"),
        (after_a_harmless_nan, "forward", "exp", ".exp()"),
        (beside_a_mask, "forward", "sqrt", ".sqrt()"),
    ],
)
def test_the_op_the_line_and_the_sample(function, phase, op, text):
    found = explained(Net(function))
    assert (found.kind, found.step, found.phase) == ("nonfinite", None, phase)
    assert (found.name, found.op, found.samples) == ("block", op, (5,))
    assert (found.file, found.line) == (__file__, line_of(function, text))
    for expected in (text, "sample 5 of 12", f"line {found.line}", "Hint"):
        assert expected in str(found)


def test_a_custom_backward_has_its_own_line():
    found = explained(Net(Custom.apply))
    assert (found.phase, found.name, found.samples) == ("backward", "block", (5,))
    assert found.line == line_of(Custom, "gradient /")


def test_the_chain_begins_at_the_mask():
    chain = explained(Net(masked_row)).chain
    assert chain[0].startswith("masked_fill in 'block' wrote")
    assert f":{line_of(masked_row, 'masked_fill')})" in chain[0]
    assert chain[-1].startswith("the loss holds 1 NaN")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(torch.arange(16) > 7, -math.inf).softmax(-1),
        lambda x: x + torch.where(x > 0, x.detach().log(), 0),
        lambda x: torch.empty_like(x).copy_(x),
        lambda x: x.relu().sqrt(),
        lambda x: x + (x.detach() / 0).isnan(),
    ],
)
def test_masks_and_discarded_values_blame_nobody(function):
    assert explained(Net(function)) is None


def test_the_input_the_weights_the_loss_and_the_update():
    model, (x, y) = Net(), batch(spoilt=[2, 7])
    found = explained(model, x)
    assert (found.phase, found.name, found.samples) == ("input", None, (2, 7))
    assert_identical(found.inputs, (x,))

    model.zero_grad()
    y[3, 1] = math.inf
    found = explained(model, y=y)
    assert (found.phase, found.name, found.op, found.samples) == ("loss", None, "mse_loss", (3,))

    model.zero_grad()
    ignored = torch.full((BATCH,), -100)
    found = hx.explain(model, lambda: F.cross_entropy(model(y.new_ones(BATCH, 8)), ignored))
    assert (found.phase, found.op) == ("loss", "nll_loss_forward")

    model.fc2.bias.data[0] = math.nan
    found = explained(model)
    assert (found.phase, found.name, found.samples) == ("weights", "fc2", ())

    model = Net().half()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.zeros(BATCH, 8).half()).sum().backward()
    found = hx.explain(model, optimizer.step)
    assert (found.phase, found.name) == ("update", "fc1.weight")
    assert "eps" in str(found)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("function", [logarithm, root_at_zero])
def test_checkpointing(function, reentrant):
    inner = Apply(function)
    model = Net(lambda x: checkpoint(inner, x, use_reentrant=reentrant))
    model.inner = inner
    found, plain = explained(model), explained(Net(function))
    assert (found.name, found.op, found.line) == ("inner", plain.op, plain.line)
    assert (found.phase, found.samples) == (plain.phase, (5,))


def test_autocast():
    model, (x, _) = Net(lambda x: x * 1000, nn.Identity()), batch(5, 1000)
    with torch.autocast("cpu", torch.float16):
        found = explained(model, x)
    assert (found.name, found.op, found.samples) == ("block", "mul", (5,))
    assert "65,504" in str(found)


def test_a_compiled_model_runs_eagerly_and_stays_compiled():
    graphs = []
    model = torch.compile(Net(logarithm), backend=lambda graph, _: graphs.append(graph) or graph)
    model(batch()[0])
    found = explained(model)
    assert (found.name, found.op, found.line) == ("block", "log", line_of(logarithm, ".log()"))
    model(batch()[0])
    assert len(graphs) == 1


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_real_model_computes_the_same_and_no_observer_sees_it(attention):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, attention_dropout=0.1, attn_implementation=attention,
    )  # fmt: skip
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(1, 49, (3, 7))
    mask = (torch.arange(7) >= torch.tensor([[0], [2], [0]])).long()

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()

    step()
    expected = [each.grad for each in model.parameters()]
    with hx.watch(model) as mon:
        assert hx.explain(model, step) is None
    assert_identical([each.grad for each in model.parameters()], expected)
    assert (len(mon), hook_count(model)) == (0, 0)

    ids[2, 3] = 49
    model.model.embed_tokens.weight.data[49] = 0
    model.model.layers[0].input_layernorm.variance_epsilon = 0
    found = hx.explain(model, step)
    assert (found.name, found.op) == ("model.layers.0.input_layernorm", "rsqrt")
    assert found.samples == (2,)
    assert found.file.endswith("modeling_llama.py")
    assert found.inputs.keys() == {"input_ids", "attention_mask", "labels"}


def test_samples_are_not_guessed_where_the_batch_may_be_second():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8), Apply(torch.log))
    found = hx.explain(model, lambda: model(torch.randn(5, 3, 8)))
    assert (found.name, found.samples) == ("1", ())


def test_a_saved_incident_shows_its_fault_again(tmp_path):
    def fresh():
        return Net(torch.log, nn.Sequential(nn.Sigmoid(), nn.Dropout(0.02)))

    found = explained(fresh())
    found.save(tmp_path / "incident.pt")
    for path in (tmp_path / "incident.pt", ROOT / "tests/incidents/stored/version1.pt"):
        saved, model = torch.load(path, weights_only=True), fresh()
        assert (saved["format"], saved["version"]) == ("pyhookext.incident", 1)
        model.load_state_dict(saved["weights"])
        torch.set_rng_state(saved["random_state"]["cpu"])
        spoilt = ~model(*saved["args"], **saved["kwargs"]).isfinite().all(1)
        assert spoilt.nonzero()[:, 0].tolist() == saved["incident"]["samples"] != []


def test_text_stays_text():
    model = nn.Sequential()
    model.add_module("a\x1b[2Jb", Apply(torch.log))
    assert "\x1b" not in str(hx.explain(model, lambda: model(-torch.ones(2))))


def test_bad_arguments_and_a_step_that_throws():
    model = Net()
    with pytest.raises(TypeError, match="lambda"):
        hx.explain(model, torch.ones(()))
    with pytest.raises(ValueError, match="no op"):
        hx.explain(model, lambda: None)
    with pytest.raises(RuntimeError, match="shapes"):
        hx.explain(model, lambda: model(torch.ones(2, 3)))
    assert hook_count(model) == 0
