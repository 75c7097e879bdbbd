"""Models, data and references for the store's tests."""

import pytest
import torch
from torch import nn

import pyhookext as hx

IGNORING_THE_HINT = pytest.mark.filterwarnings(
    "ignore:collect runs whole forward passes. stop_early"
)


class Tagger(nn.Module):
    """Tokens in, one vector per token out of each block, and one per sample out of `pool`."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.embed = nn.Embedding(50, 6)
            self.h = nn.ModuleList(
                nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Dropout()) for _ in "abc"
            )
            self.pool = nn.Linear(6, 2)

    def forward(self, ids, attention_mask=None):
        x = self.embed(ids)
        for block in self.h:
            x = block(x)
        return self.pool(x.mean(1))


def texts(count=8, size=3, seed=0):
    """Batches of changing length, with holes in their masks."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(size, 4 + number % 3) for number in range(count)]
    return [
        {
            "ids": torch.randint(50, shape, generator=generator),
            "attention_mask": (torch.rand(shape, generator=generator) < 0.7).long(),
        }
        for shape in shapes
    ]


def collect_texts(folder, batches=None, model=None, layers="h.1", **options):
    """By default, with two batches in each shard."""
    options = {"mask": "attention_mask", "shard_bytes": 4000, "stop_early": False, **options}
    batches = texts() if batches is None else batches
    return hx.collect(Tagger() if model is None else model, batches, layers, folder, **options)


def outputs(model, name, batches):
    """For each batch, the layer's output in each of its calls, by a plain hook."""
    found = []
    handle = model.get_submodule(name).register_forward_hook(
        lambda _, __, out: found[-1].append((out[0] if isinstance(out, tuple) else out).clone())
    )
    with torch.no_grad():
        for batch in batches:
            found.append([])
            model.eval()(**batch) if isinstance(batch, dict) else model.eval()(batch)
    handle.remove()
    return found


def kept_tokens(batches, name="h.1", model=None):
    """The rows, samples and tokens that a store must have."""
    rows, places, first = [], [], 0
    for batch, (output,) in zip(
        batches, outputs(Tagger() if model is None else model, name, batches), strict=True
    ):
        for sample, token in batch["attention_mask"].nonzero().tolist():
            rows.append(output[sample, token].cpu())
            places.append((first + sample, token))
        first += len(output)
    return torch.stack(rows), *torch.tensor(places).unbind(1)


def assert_rows(rows, expected):
    for found, wanted in zip((rows[:], rows.samples, rows.tokens), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


def shard_files(folder):
    return sorted(folder.glob("rank-*/*.safetensors"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing_after(count, batches, error=RuntimeError):
    yield from batches[:count]
    raise error("the loader failed")
