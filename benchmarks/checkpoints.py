"""Loading a 1 GiB checkpoint, inspecting it, matching many keys, and refusing too many."""

import json
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import pyhookext as hx
from benchmarks.timing import Race, anonymous_bytes, heading, row
from pyhookext.checkpoints import limits
from pyhookext.checkpoints.matching.candidates import Candidates
from pyhookext.checkpoints.matching.pairing import Pairing
from pyhookext.checkpoints.matching.plan import Plan
from pyhookext.checkpoints.matching.target import Target
from pyhookext.cli.inspect import describe

MIB = 2**20


def peak_anonymous_bytes(work: Callable[[], object]) -> int:
    """The most that `work` adds. The kernel keeps no such peak, so a thread samples it."""
    readings, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            readings.append(anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(readings) - readings[0]


def touched_bytes(work: Callable[[], object]) -> int:
    """What `work` reads, plus the most that it maps or allocates."""

    def counters() -> int:
        lines = [Path("/proc/self", name).read_text().splitlines() for name in ("io", "status")]
        facts = dict(line.split()[:2] for part in lines for line in part if line.split()[1:])
        return int(facts["rchar:"]) + 1024 * int(facts["VmHWM:"])

    work()
    Path("/proc/self/clear_refs").write_text("5")
    before = counters()
    work()
    return counters() - before


def large_files(folder: Path) -> None:
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(256)))
    files = {"zip": folder / "model.pt", "safetensors": folder / "model.safetensors"}
    for path in files.values():
        hx.save_checkpoint(model, path)

    def with_torch(_: object = None) -> None:
        model.load_state_dict(torch.load(files["zip"], weights_only=True))

    def ours(path: Path, _: object = None) -> None:
        hx.load_checkpoint(model, path)

    # Ours first, since memory that torch has freed would be there to use again unseen.
    memory = {kind: peak_anonymous_bytes(partial(ours, path)) for kind, path in files.items()}
    baseline = peak_anonymous_bytes(with_torch)
    runners = {kind: partial(ours, path) for kind, path in files.items()}
    race = Race({"torch": with_torch, **runners}, lambda: None, rounds=7, warm_up=1)
    heading("Loading 1 GiB from the page cache, against torch.load + load_state_dict")
    row("torch.load + load_state_dict", race.seconds("torch"), "s")
    row("its extra anonymous memory", baseline / MIB, "MiB")
    for kind in files:
        row(f"{kind}: time over torch's", race.ratio(kind, "torch"), at_most=1)
        row(f"{kind}: extra anonymous memory over torch's", memory[kind] / baseline, at_most=0.25)

    heading("Inspecting those files")
    for kind, path in files.items():
        inspect = partial(describe, str(path))
        # The smallest weight has 4 MiB.
        row(f"{kind}: read, mapped or allocated", touched_bytes(inspect) / MIB, "MiB", at_most=4)


def mixture_of_experts(keys: int) -> nn.Module:
    def expert() -> nn.Module:
        return nn.ParameterDict({f"w{i}": torch.zeros(1) for i in range(10)})

    layers = (nn.ModuleList(expert() for _ in range(100)) for _ in range(keys // 1000))
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def many_keys() -> None:
    def runners(count: int) -> dict[str, Callable[[object], object]]:
        target = Target(nn.DataParallel(mixture_of_experts(count)).cpu())
        # Sorted, as in a safetensors file, and so not in the model's order.
        keys = sorted(key.removeprefix("module.") for key in target.state)
        state = {f"model._orig_mod.{key}": torch.zeros(1) for key in keys}
        plain, with_stray = map(Candidates.of_dict, (state, {**state, "stray": torch.zeros(1)}))
        names = {key: key for key in state}
        return {
            "every key fits": lambda _: Plan(plain, None, target, None),
            "one key does not": lambda _: Plan(with_stray, None, target, None),
            "names alone, without shapes and ties": lambda _: Pairing(state, names, target.state),
        }

    heading("Matching keys, with wrappers on both sides and a prefix to infer")
    few, many = runners(10_000), runners(100_000)
    for label in few:
        race = Race({"10k": few[label], "100k": many[label]}, lambda: None, rounds=11)
        row(f"{label}: 100,000 keys", race.seconds("100k"), "s")
        row(f"{label}: over 10,000", race.ratio("100k", "10k"), at_most=12)


def refusals(folder: Path) -> None:
    count, row_of = limits.TENSORS_IN_A_FILE + 1, torch.zeros(limits.TENSORS_IN_A_FILE + 1)
    torch.save({f"w{i}": row_of[i] for i in range(count)}, folder / "views")
    torch.save(dict.fromkeys(map(str, range(count)), row_of), folder / "names")
    homes = dict.fromkeys(map(str, range(limits.KEYS_IN_AN_INDEX + 1)), "shard")
    (folder / "index").write_text(json.dumps({"weight_map": homes}))
    heading("Refusing a file with too many keys")
    for name, label in (
        ("views", "tensors"),
        ("names", "names of a tensor"),
        ("index", "an index"),
    ):
        start = time.perf_counter()
        try:
            hx.read_checkpoint(folder / name)
        except hx.Error:
            row(label, time.perf_counter() - start, "s", at_most=1)
        else:
            raise AssertionError(f"{name} was not refused")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        large_files(Path(temporary))
        many_keys()
        refusals(Path(temporary))
