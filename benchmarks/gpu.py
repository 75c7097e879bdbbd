"""The CUDA kernels against the copy bandwidth, torch ops and a bare training step.

`python -m benchmarks.gpu cpu` rehearses it at a small size. Those figures mean nothing.
"""

import functools
import sys
from collections.abc import Callable, Mapping

import torch
import transformers
from torch import Tensor, nn

import pyhookext as hx
from benchmarks.baselines import same_figures
from benchmarks.models import Workload
from benchmarks.timing import Race, heading, row
from pyhookext.kernels.accumulate import Extras, accumulator
from pyhookext.kernels.binning import binning_for
from pyhookext.kernels.ring import Ring
from pyhookext.kernels.state import State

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
    ring = Ring(1, dtype, device)
    ring.grow(x.numel())
    passes: dict[str, tuple[Runner, float | None]] = {
        "moments and counts": (hook_call(x, False), 80),
        "with the histogram": (counted, 60),
        "with the histogram, half zeros": (lambda _: counted(half_zero), 60),
        "with the histogram, constant": (lambda _: counted(constant), 60),
        "with 100 equal-width bins": (hook_call(x, hx.Bins(100, -3, 3)), None),
        "with the histogram, channels in the middle": (hook_call(x, True, 1), None),
        "with the histogram, channels last": (hook_call(x, True, 2), None),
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
    peers = race({"stats": hx.stats, "torch": same_figures}, x.flatten(), calls // 10 or 1)
    row("hx.stats against the same by torch ops", peers.ratio("torch", "stats"), at_least=8)


def small_calls(device: torch.device) -> None:
    heading("Time per call, host and device together")
    calls = 200 if device.type == "cuda" else 2
    for elements in (2**10, 2**16, 2**22):
        x = torch.randn(elements, dtype=torch.bfloat16, device=device)
        timed = race({"a hook call": hook_call(x, True), "torch.sum": torch.sum}, x, calls)
        for name in ("a hook call", "torch.sum"):
            row(f"{name}, {elements:,} elements", 1e6 * timed.seconds(name) / calls, "us")


def training(device: torch.device) -> None:
    config, shape = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2), (1, 16)
    if device.type == "cuda":
        config = transformers.GPT2Config(n_embd=1024, n_layer=24, n_head=16)
        shape = (8 if torch.cuda.mem_get_info(device)[1] > 40e9 else 1, 1024)
    with device:
        model = transformers.GPT2LMHeadModel(config).bfloat16().train()
        tokens = torch.randint(config.vocab_size, shape)
    watched = Workload("GPT-2", model, lambda: tokens).copy()
    bare_optimizer, optimizer = (torch.optim.AdamW(model.parameters(), 1e-5) for _ in range(2))

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    runners: dict[str, Runner] = {
        "bare": functools.partial(step, model, bare_optimizer),
        "watched": functools.partial(step, watched, optimizer),
    }
    with hx.watch(watched, "transformer.h.*", optimizer=optimizer) as monitor:
        timed = race(runners, tokens, calls=3)
    assert len(monitor) == len(monitor.at("grad_output")) >= config.n_layer
    heading(f"bf16 training step of GPT-2, {config.n_layer} blocks, {shape[0]}x{shape[1]} tokens")
    row("bare", 1e3 * timed.seconds("bare") / 3, "ms")
    row("every block's output and gradient watched", timed.ratio("watched", "bare"), at_most=1.03)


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
    training(device)


if __name__ == "__main__":
    main()
