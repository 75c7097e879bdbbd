"""Train linear probes on distilgpt2: which layers know whether the subject was plural?

The probe reads only the last token, which is the same word for "The dog near the gates" as for
"The dogs near the gates". It is tested on subjects that it was not trained on.
"""

import itertools
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import pyhookext as hx

MODEL = "distilbert/distilgpt2"
LAYERS = ["wte", "h.1", "h.3"]
SUBJECTS = {
    "train": ["dog", "teacher", "car", "farmer", "book", "bird", "singer", "lamp", "ship", "king"],
    "test": ["doctor", "horse", "letter", "player"],
}
ENDINGS = ["near the gate", "near the gates", "behind the old house", "behind the old houses"]


def last_token(batch: dict[str, Tensor]) -> Tensor:
    kept = batch["attention_mask"]
    return torch.arange(kept.size(1)) == kept.sum(1, keepdim=True) - 1


def main(folder: Path) -> dict[str, float]:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = AutoModel.from_pretrained(MODEL)
    stores, labels = {}, {}
    for part, subjects in SUBJECTS.items():
        cases = list(itertools.product(subjects, ("", "s"), ENDINGS))
        texts = [f"The {subject}{plural} {ending}" for subject, plural, ending in cases]
        batches = (
            tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")
            for start in range(0, len(texts), 16)
        )
        stores[part] = hx.collect(
            model, batches, LAYERS, folder / part, mask=last_token, stop_early=True
        )
        labels[part] = torch.tensor([float(plural == "s") for _, plural, _ in cases])

    accuracies = {}
    for name in LAYERS:
        # The statistics for standardising were gathered on the way.
        channels = stores["train"].stats(name).channels
        assert channels is not None
        mean, std = channels.mean.float(), channels.std.float() + 1e-6
        probe = nn.Linear(len(channels), 1)
        optimizer = torch.optim.AdamW(probe.parameters(), lr=3e-3)
        for epoch in range(30):
            shuffled = stores["train"].batches(name, 16, shuffle=True, seed=epoch, indices=True)
            for rows, samples, _ in shuffled:
                logits, wanted = probe((rows - mean) / std)[:, 0], labels["train"][samples]
                nn.functional.binary_cross_entropy_with_logits(logits, wanted).backward()
                optimizer.step()
                optimizer.zero_grad()

        test = stores["test"][name]
        guesses = probe((test[:] - mean) / std)[:, 0] > 0
        accuracies[name] = (guesses == labels["test"][test.samples]).float().mean().item()
        print(f"{name:<4} {accuracies[name]:.0%} right on new subjects")
    return accuracies


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
