"""Find the outlier channels of the pretrained distilgpt2, and the tokens that they come from."""

import tempfile
from pathlib import Path

from transformers import AutoModel, AutoTokenizer

import pyhookext as hx

MODEL = "distilbert/distilgpt2"
LAYER = "h.3"
TEXTS = [
    "The ferry was late again, so we ate our sandwiches on the pier.",
    "Water boils at a lower temperature on a mountain than at sea level.",
    "She tuned the cello twice before anyone else had arrived.",
    "Nobody in the village could remember who had planted the walnut tree by the bridge.",
    "Fold the dough three times and let it rest.",
    "Prices rose in March and fell back by the summer.",
    "If the test fails, read the first error and ignore the rest.",
    "A fox crossed the car park at dawn.",
]


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = AutoModel.from_pretrained(MODEL)
    batches = [tokenizer(x, padding=True, return_tensors="pt") for x in (TEXTS[:4], TEXTS[4:])]
    store = hx.collect(model, batches, "h.*", to=folder, mask="attention_mask", stop_early=True)

    print("layer   largest  channel  median channel's largest")
    for name in store:
        channels = store.stats(name).channels
        assert channels is not None
        peak, channel = channels.absmax.max(0)
        print(f"{name:<5} {peak:>9.1f} {channel:>8} {channels.absmax.median():>25.1f}")

    # Each row knows its token, so the statistics can be taken again without the first.
    rows = store[LAYER]
    assert rows.tokens is not None
    for label, kept in (("First tokens", rows.tokens == 0), ("Other tokens", rows.tokens > 0)):
        channels = hx.stats(rows[kept], channel_dim=-1).channels
        assert channels is not None
        peaks, numbers = channels.absmax.topk(3)
        found = [f"{x:.0f} in channel {n}" for x, n in zip(peaks, numbers, strict=True)]
        print(f"{label} of {LAYER}: {', '.join(found)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
