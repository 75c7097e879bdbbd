"""The CUDA kernels against the copy bandwidth, torch ops and a bare training step.

`python -m benchmarks.gpu cpu` rehearses it at a small size. Those figures mean nothing.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import pyhookext as hx
from benchmarks.baselines import same_difference, same_figures
from benchmarks.models import Workload
from benchmarks.statistics import read_stats
from benchmarks.timing import Race, heading, row
from pyhookext.kernels import moments
from pyhookext.kernels.accumulate import Extras, accumulate_many, accumulator
from pyhookext.kernels.binning import binning_for
from pyhookext.kernels.difference import difference
from pyhookext.kernels.ring import Ring
from pyhookext.kernels.state import State, zero_words

MIB = 2**20
Runner = Callable[[Tensor], object]


def race(runners: Mapping[str, Runner], x: Tensor, calls: int) -> Race:
    """A turn queues several calls and then waits, so that the wait's own cost matters little."""

    def turn(run: Runner, x: Tensor) -> None:
        for _ in range(calls):
            run(x)
        wait(x.device)

    wait(x.device)
    turns = {name: functools.partial(turn, run) for name, run in runners.items()}
    return Race(turns, lambda: x, rounds=9 if x.is_cuda else 1, warm_up=2 if x.is_cuda else 0)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def hook_call(x: Tensor, histogram: bool | hx.Bins, channel_dim: int | None = None) -> Runner:
    """What a monitor's hook does, with a state that already exists."""
    channels = None if channel_dim is None else x.size(channel_dim)
    state = State.empty(x.device, binning_for(histogram), channels)
    extras = Extras(channels=state.channels, channel_dim=channel_dim or 0)
    return functools.partial(accumulator(state), extras=extras)


def bandwidth(device: torch.device, dtype: torch.dtype, size: int) -> None:
    x = torch.randn(size // dtype.itemsize, dtype=dtype, device=device).view(-1, 128, 1024)
    half_zero, constant, counted = x.relu(), torch.full_like(x, 0.3), hook_call(x, True)
    masked, packed = x.masked_fill(x < 0, -torch.inf), dtype == torch.bfloat16
    ring = Ring(1, dtype, device)
    ring.grow(x.numel())
    passes: dict[str, tuple[Runner, float | None]] = {
        "moments and counts": (hook_call(x, False), 90 if packed else 80),
        "with the histogram": (counted, 75 if packed else 60),
        "with the histogram, half -inf": (lambda _: counted(masked), None),
        "with the histogram, half zeros": (lambda _: counted(half_zero), 60),
        "with the histogram, constant": (lambda _: counted(constant), 60),
        "with 100 equal-width bins": (hook_call(x, hx.Bins(100, -3, 3)), None),
        "with the histogram, channels in the middle": (hook_call(x, True, 1), None),
        "with the histogram, channels last": (hook_call(x, True, 2), 60 if packed else None),
    }
    copies: dict[str, Runner] = {
        "copy": torch.empty_like(x).copy_,
        "capture": lambda x: ring.write(x, 1),
    }
    calls = 20 if x.is_cuda else 1
    timed = race({name: run for name, (run, _) in passes.items()} | copies, x, calls)
    heading(f"{size // MIB} MiB of {dtype}, as a share of the limit")
    # A copy moves each byte twice.
    row("the limit: a device-to-device copy", 2e-9 * size * calls / timed.seconds("copy"), "GB/s")
    for name, (_, target) in passes.items():
        row(name, 100 * timed.ratio("copy", name) / 2, "%", at_least=target)
    row("a capture", 100 * timed.ratio("copy", "capture"), "%")
    peers = race({"stats": read_stats, "torch": same_figures}, x.flatten(), calls // 10 or 1)
    row("hx.stats against the same by torch ops", peers.ratio("torch", "stats"), at_least=8)


def small_calls(device: torch.device) -> None:
    heading("Time per call, host and device together")
    calls = 200 if device.type == "cuda" else 2
    for elements in (2**10, 2**16, 2**22):
        x = torch.randn(elements, dtype=torch.bfloat16, device=device)
        timed = race({"a hook call": hook_call(x, True), "torch.sum": torch.sum}, x, calls)
        for name in ("a hook call", "torch.sum"):
            each, target = timed.seconds(name) / calls, (name, elements) == ("a hook call", 2**10)
            row(f"{name}, {elements:,} elements", 1e6 * each, "us", at_most=8 if target else None)


def many_gradients(device: torch.device) -> None:
    gradients = [torch.randn(1024, device=device) for _ in range(1000)]
    table, rows = zero_words(device, len(gradients), moments.WORDS), range(len(gradients))
    runners: dict[str, Runner] = {
        "ours": lambda _: accumulate_many(gradients, table, rows),
        "torch": lambda _: torch._foreach_norm(gradients),
    }
    heading("1,000 gradients of 1,024 elements, no histogram")
    ratio = race(runners, table, calls=5).ratio("ours", "torch")
    row("time over torch._foreach_norm", ratio, at_most=1)


def two_tensors(device: torch.device) -> None:
    a, b = torch.randn(2, 2**24 if device.type == "cuda" else 2**18, device=device)
    runners: dict[str, Runner] = {
        "ours": lambda _: difference(a, b),
        "dot": lambda _: a.dot(b),
        "same": lambda _: same_difference(a, b),
    }
    timed = race(runners, a, calls=5)
    heading(f"The difference of two tensors, {len(a):,} float32")
    row("time over torch.dot", timed.ratio("ours", "dot"), at_most=1.3)
    row("speed-up over the same figures by torch ops", timed.ratio("same", "ours"), at_least=10)


def training(device: torch.device) -> None:
    config, shape = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2), (1, 16)
    if device.type == "cuda":
        config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16)
        shape = (8 if torch.cuda.mem_get_info(device)[1] > 40e9 else 1, 1024)
    with device:
        model = transformers.GPT2LMHeadModel(config).bfloat16().train()
        tokens = torch.randint(config.vocab_size, shape)
    workload = Workload("GPT-2", model, lambda: tokens)
    heading(f"bf16 training step of GPT-2, {config.n_layer} blocks, {shape[0]}x{shape[1]} tokens")
    cases = {
        "every block": ("transformer.h.*", False, 1.02),
        "every leaf": (None, False, 1.08),
        "every block, under torch.compile": ("transformer.h.*", True, 1.03),
    }
    for label, (layers, compiled, target) in cases.items():
        timed = watched_against_bare(workload, layers, compiled)
        row(f"{label}: bare", 1e3 * timed.seconds("bare") / 3, "ms")
        row(
            "... with outputs and gradients watched", timed.ratio("watched", "bare"), at_most=target
        )
    timed = watched_against_bare(workload, None, False, every=50, explain=True, on_nonfinite="skip")
    row(
        "the guard with explain=True, between recorded steps",
        timed.ratio("watched", "bare"),
        at_most=1.01,
    )


def watched_against_bare(
    workload: Workload, layers: str | None, compiled: bool, **options: Any
) -> Race:
    def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    tokens = workload.make_input()
    copies: dict[str, Any] = {name: workload.copy() for name in ("bare", "watched")}
    optimizers = {name: torch.optim.AdamW(each.parameters(), 1e-5) for name, each in copies.items()}
    runners = {name: functools.partial(step, copies[name], optimizers[name]) for name in copies}
    with hx.watch(copies["watched"], layers, optimizer=optimizers["watched"], **options) as monitor:
        if compiled:
            # Block by block, so that each model compiles one graph and the check stays short.
            for block in (block for each in copies.values() for block in each.transformer.h):
                block.compile(backend="inductor" if tokens.is_cuda else "aot_eager")
        timed = race(runners, tokens, calls=3)
    assert len(monitor) >= len(monitor.at("grad_output")) >= len(copies["bare"].transformer.h)
    return timed


def main() -> None:
    transformers.logging.set_verbosity_error()
    device = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
    if hx.backend(device) == "torch":
        sys.exit(f"There are no native kernels on {device}. `pyhookext doctor` says why.")
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else "A rehearsal, not a measurement"
    print(f"{name}, torch {torch.__version__}")
    for size in (256 * MIB, 1024 * MIB) if on_gpu else (MIB,):
        for dtype in (torch.float32, torch.bfloat16):
            bandwidth(device, dtype, size)
    small_calls(device)
    many_gradients(device)
    two_tensors(device)
    training(device)


if __name__ == "__main__":
    main()
