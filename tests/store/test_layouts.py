"""Where the samples and tokens lie, also where sizes are equal by chance.

The reference runs each sample alone, so that there is nothing to tell apart.
"""

import dataclasses

import pytest
import torch
import transformers
from torch import nn

import pyhookext as hx
from pyhookext.errors import Notice
from tests.reference import assert_channels
from tests.store.making import IGNORING_THE_HINT, assert_rows, count_calls
from tests.support import Apply

pytestmark = [IGNORING_THE_HINT, pytest.mark.filterwarnings("ignore:enable_nested_tensor")]

WIDTH = 4
# The samples and tokens of each batch.
SHAPES = [[(3, 5), (2, 6)], [(5, 5), (1, 5)], [(4, 4), (4, 3)], [(1, 4), (4, 1), (2, 3)]]


def alone(model, name, batches):
    """The layer's first tensor for each sample, as (token, channel)."""
    found = []

    def keep(_, __, output):
        found.append((output[0] if isinstance(output, tuple) else output).flatten(0, -2))

    with model.get_submodule(name).register_forward_hook(keep), torch.no_grad():
        for sample in (each for batch in batches for each in batch.split(1)):
            model.eval()(sample)
    return found


def assert_collects(model, name, batches, folder):
    expected = alone(model, name, batches)
    rows = hx.collect(model, batches, name, folder / "samples")[name]
    torch.testing.assert_close(list(rows), expected)
    assert_channels(rows.stats(), list(rows), -1)

    def odd(batch):
        return torch.arange(batch.shape[:2].numel()).view(batch.shape[:2]) % 3 != 1

    masks = [each for batch in batches for each in odd(batch)]
    rows = hx.collect(model, batches, name, folder / "tokens", mask=odd)[name]
    kept = torch.cat([x[mask] for x, mask in zip(expected, masks, strict=True)])
    torch.testing.assert_close(rows[:], kept)
    places = [[n, token] for n, mask in enumerate(masks) for (token,) in mask.nonzero().tolist()]
    assert torch.stack([rows.samples, rows.tokens], 1).tolist() == places


def sequence_first(layer):
    return nn.Sequential(Apply(lambda x: x.transpose(0, 1)), layer)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH), 2)


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: sequence_first(encoder()), "1.layers.1"),
        (lambda: sequence_first(nn.LSTM(WIDTH, WIDTH)), "1"),
        (lambda: sequence_first(nn.Flatten(0, 1)), "1"),
        (lambda: nn.Flatten(0, 1), ""),
    ],
)
@pytest.mark.filterwarnings("ignore:The mask does not fit the output of '1.1")
def test_sequence_first_and_merged(tmp_path, make, name, shapes):
    assert_collects(make(), name, [torch.randn(*each, WIDTH) for each in shapes], tmp_path)


def pretrained(kind, **options):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, **options}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize(
    ("kind", "name"), [("opt", "decoder.layers.0.fc1"), ("gpt2", "h.0.mlp.c_proj")]
)
def test_language_models(tmp_path, kind, name, shapes):
    ids = {"vocab_size": 50, "bos_token_id": 2, "eos_token_id": 2}
    model = pretrained(kind, ffn_dim=WIDTH, word_embed_proj_dim=WIDTH, **ids)
    assert_collects(model, name, [torch.randint(3, 50, each) for each in shapes], tmp_path)


@pytest.mark.parametrize("size", [1, 3, 4, 5])
def test_vision_transformer(tmp_path, size):
    model = pretrained("vit", intermediate_size=WIDTH, image_size=4, patch_size=2)
    batches = [torch.randn(size, 3, 4, 4)] * 2
    rows = hx.collect(model, batches, "layernorm", tmp_path)["layernorm"]
    torch.testing.assert_close(list(rows), alone(model, "layernorm", batches))


def test_merged_tokens_in_bfloat16(tmp_path):
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(64, 64)).bfloat16()
    x = torch.randn(8, 8, 64).bfloat16()
    assert torch.equal(hx.collect(model, [x], "1", tmp_path)["1"][:], model(x).view_as(x))


def test_states_of_an_lstm(tmp_path):
    model, x = nn.LSTM(3, 3, num_layers=3, batch_first=True), torch.randn(3, 3, 3)
    output, (hidden, _) = model(x)
    store = hx.collect(model, [x], "", tmp_path)
    torch.testing.assert_close(store[""][:], output)
    torch.testing.assert_close(store[":1.0"][:], hidden.transpose(0, 1))


@pytest.mark.parametrize("reduce", [lambda x: x.mean(0), lambda x: torch.eye(4), torch.sum])
def test_tensor_without_samples_is_refused(tmp_path, reduce):
    with pytest.raises(hx.Error, match="follow the batch's 4 samples"):
        hx.collect(Apply(reduce), [torch.randn(4, 4, 4)], "", tmp_path)


def test_tokens_that_an_expert_picks_are_refused(tmp_path):
    # Two for each sample on average, but not of each.
    x = torch.tensor([[1.0, 2, 3], [4, -1, -1], [5, 6, -1]])
    with pytest.raises(hx.Error, match="follow the batch's 3 samples"):
        hx.collect(Apply(lambda x: x[x > 0]), [x], "", tmp_path)


@pytest.mark.parametrize(
    "layer", [Apply(lambda x: x.mean(1)), Apply(lambda x: x.transpose(1, 2)), nn.Conv1d(4, 4, 1)]
)
def test_channels_are_not_taken_for_as_many_tokens(tmp_path, layer):
    with pytest.raises(hx.Error, match=r"mask's shape \(3, 4\)"):
        hx.collect(layer, [(torch.randn(3, 4, 4), torch.ones(3, 4))], "", tmp_path, mask=1)


def test_first_batch_that_shows_no_order(tmp_path):
    batches = [torch.ones(3, 2, 4), torch.randn(3, 2, 4)]
    store = hx.collect(sequence_first(nn.Flatten(0, 1)), batches, "1", tmp_path)
    assert torch.equal(store["1"][:], torch.cat(batches))


def test_model_with_a_fixed_batch_size(tmp_path):
    x = torch.randn(4, 4, 2)
    with pytest.warns(Notice, match="another number of samples"):
        store = hx.collect(Apply(lambda x: x.view(4, 4, 2)), [x], "", tmp_path)
    assert torch.equal(store[""][:], x)


def test_input_that_does_not_go_by_sample(tmp_path):
    model = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True).eval()
    batch = {"src": torch.randn(5, 5, WIDTH), "src_mask": torch.ones(5, 5).triu(1).bool()}
    torch.testing.assert_close(hx.collect(model, [batch], "", tmp_path)[""][:], model(**batch))


@dataclasses.dataclass
class Held:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [(Held, lambda held: held.x), (torch.Tensor.tolist, torch.tensor), (torch.Tensor.numpy,) * 2],
)
def test_inputs_of_other_kinds(tmp_path, pack, unpack):
    x, unpack = torch.randn(3, 3), torch.tensor if unpack is pack else unpack
    assert torch.equal(
        hx.collect(Apply(lambda y: unpack(y).T), [(pack(x),)], "", tmp_path)[""][:], x
    )


@pytest.mark.parametrize("make", [encoder, lambda: nn.GRU(WIDTH, 2)])
@pytest.mark.parametrize("tokens", [3, 5])
def test_input_with_the_sequence_first_needs_the_argument(tmp_path, make, tokens):
    model, x = make().eval(), torch.randn(tokens, 3, WIDTH)
    with pytest.warns(Notice) as notices:
        hx.collect(model, [x], "", tmp_path / "unsure")
    assert any("batch_first=False, pass batch_dim=1" in str(each.message) for each in notices)
    output = model(x)
    expected = (output[0] if isinstance(output, tuple) else output).transpose(0, 1)
    torch.testing.assert_close(
        hx.collect(model, [x], "", tmp_path / "a", batch_dim=1)[""][:], expected
    )


def test_trial_leaves_the_random_numbers_alone(tmp_path):
    model, batches = Apply(lambda x: x + torch.randn_like(x)), [torch.zeros(3, 2)] * 2
    expected = torch.cat(list(map(model, batches)))
    torch.manual_seed(0)
    with pytest.warns(Notice, match="or on chance"):
        store = hx.collect(model, batches, "", tmp_path)
    assert_rows(store[""], (expected, torch.arange(6), None))


def test_one_trial_serves_batches_of_any_length(tmp_path):
    model = nn.Flatten(0, 1)
    calls = count_calls(model)
    hx.collect(model, [torch.randn(3, length, 2) for length in range(4, 9)], "", tmp_path)
    assert len(calls) == 5 + 1
