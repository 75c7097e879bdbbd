"""The hard inputs that every implementation of the kernels must get right."""

import math

import torch
from hypothesis import strategies as st

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
FP8 = (
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.float8_e5m2fnuz,
    torch.float8_e4m3fnuz,
    torch.float8_e8m0fnu,
)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16)
N = 70_001  # Several tasks, and a tail.


def planted(x, place, value):
    x[place] = value
    return x


def every_bit_pattern(dtype):
    if dtype.itemsize == 1:
        return torch.arange(256).to(torch.uint8).view(dtype)
    return torch.arange(2**16).to(torch.int16).view(dtype)


def every_finite_value(dtype):
    values = every_bit_pattern(dtype)
    return values[values.isfinite()].repeat(2)


def random_bits(dtype):
    return torch.randint(256, (N * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def causally_masked(dtype, fill):
    x, hidden = torch.randn(150, 150).to(dtype), torch.ones(150, 150).triu(1).bool()
    if fill == "-1e4":
        return x - 1e4 * hidden.to(dtype)
    # Sums of float64's own minimum are past every range.
    x = x.masked_fill(hidden, max(torch.finfo(dtype).min, -1e300))
    return planted(x, (slice(None), slice(140, None)), -math.inf) if "inf " in fill else x


def scattered_mask(dtype):
    """Off centre and with zeros. A lone other value interrupts some runs, at varying places."""
    x = (9 + torch.randn(9_000)).where(torch.rand(9_000) < 0.9, 0)
    x[torch.rand(9_000) < torch.linspace(-1, 3, 9_000)] = -math.inf
    x[3_000::131] = torch.tensor([math.nan, math.inf, -5.0]).repeat(99)[: len(x[3_000::131])]
    return x.to(dtype)


HARD = {
    "normal": lambda: torch.randn(N),
    "after relu": lambda: torch.randn(N).relu(),
    "negative zeros": lambda: -torch.randn(N).relu(),
    "constant": lambda: torch.full((N,), 0.3),
    "zeros": lambda: torch.zeros(N),
    "1e4 +- 1": lambda: 1e4 + torch.randn(N),
    "one ulp apart": lambda: planted(torch.full((N,), 1e4), 9_000, 1e4 + 0.001),
    "1e30": lambda: 1e30 * torch.randn(N),
    "1e-30": lambda: 1e-30 * torch.randn(N),
    "subnormal": lambda: 1e-41 * torch.randn(N),
    "largest float32": lambda: torch.finfo().max * torch.randn(N).sign(),
    "ramp": lambda: torch.arange(float(N)),
    "jump": lambda: torch.cat([1e6 + torch.randn(N), torch.randn(N)]),
    "outlier first": lambda: planted(torch.randn(N), 0, 1e25),
    "outlier at a block's start": lambda: planted(torch.randn(N), 8_192, -1e12),
    "outlier inside": lambda: planted(1e4 + torch.randn(N), 33_333, 1e9),
    "outlier last": lambda: planted(torch.randn(N), -1, 1e30),
    "nan first": lambda: planted(torch.randn(N), 0, math.nan),
    "nan in a constant": lambda: planted(torch.ones(N), 5_000, math.nan),
    "both infinities": lambda: planted(planted(torch.randn(N), 7, math.inf), -9, -math.inf),
    "all nan": lambda: torch.full((N,), math.nan),
    "causal mask": lambda: torch.randn(200, 200) + torch.full((200, 200), -math.inf).triu(1),
    **{
        f"a mask of {fill}, {d}": lambda fill=fill, d=d: causally_masked(d, fill)
        for d in FLOATS
        for fill in ("finfo.min", "-inf and finfo.min", "-1e4")
    },
    **{f"-inf in runs and scattered, {d}": lambda d=d: scattered_mask(d) for d in FLOATS},
    "a nan in 1,000": lambda: planted(torch.randn(N), slice(0, N, 999), math.nan),
    "nan among extremes": lambda: planted(1e-30 * (5 + torch.randn(N)), slice(0, N, 99), math.nan),
    "a quiet nan's payload": lambda: planted(
        torch.randn(N).view(torch.int32), slice(0, N, 99), 0x7F800001
    ).view(torch.float32),
    "changing magnitudes": lambda: (
        torch.randn(17, 4_096) * 10 ** (70 * torch.rand(17, 1) - 35)
    ).flatten(),
    "any float64": lambda: random_bits(torch.float64).clamp(-1e300, 1e300),
    "any float32": lambda: random_bits(torch.float32),
    "float64": lambda: torch.randn(N, dtype=torch.float64),
    "float64 1e12 +- 1": lambda: 1e12 + torch.randn(N, dtype=torch.float64),
    "float64 1e300": lambda: 1e300 * torch.randn(N, dtype=torch.float64),
    "float64 1e-300": lambda: 1e-300 * torch.randn(N, dtype=torch.float64),
    "float64 just under an edge": lambda: 1 - 1e-12 * torch.rand(N, dtype=torch.float64),
    "bfloat16": lambda: torch.randn(N).relu().bfloat16(),
    "float16": lambda: (100 + torch.randn(N)).half(),
    **{f"every {d}": lambda d=d: every_bit_pattern(d) for d in (*FLOATS[2:], *FP8)},
    **{f"every finite {d}": lambda d=d: every_finite_value(d) for d in FLOATS[2:]},
    **{f"any {d}": lambda d=d: random_bits(d) for d in (*INTEGERS, torch.uint32, torch.uint64)},
    "bool": lambda: torch.rand(N) > 0.3,
    "empty": lambda: torch.empty(3, 0, 2),
    "0-d": lambda: torch.tensor(2.5),
    "misaligned": lambda: torch.randn(N)[1:],
    "misaligned float16": lambda: torch.randn(N).half()[3:],
    "channels-last": lambda: torch.randn(4, 9, 31, 33).to(memory_format=torch.channels_last),
    "every third": lambda: torch.randn(N)[::3],
    "short rows": lambda: torch.randn(300, 20, 30)[1:, ::2, 3:8],
    "long rows": lambda: torch.randn(9, 10_000)[:, 5:9_000],
    "broadcast": lambda: torch.randn(50, 1, 100).expand(50, 7, 100),
    "overlapping": lambda: torch.randn(2_000).unfold(0, 50, 7),
}


@st.composite
def tensors(draw):
    """Any dtype, scale, offset and strides, with special values planted."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.lists(st.integers(1, 9), max_size=3))
    shape.append(draw(st.sampled_from([0, 1, 5, 63, 64, 65, 300])))
    x = torch.randn(shape, dtype=torch.float64, generator=generator)
    x = (x + draw(st.sampled_from([0, 0, 3, -1e4]))) * 10.0 ** draw(st.integers(-32, 32))
    specials = st.sampled_from([0.0, -0.0, math.nan, math.inf, -math.inf, 1e30, -1e-30])
    for value in draw(st.lists(specials, max_size=3)) if x.numel() else []:
        x.view(-1)[draw(st.integers(0, x.numel() - 1))] = value
    x = x.to(draw(st.sampled_from(FLOATS))).permute(draw(st.permutations(range(len(shape)))))
    return x[tuple(slice(None, None, draw(st.sampled_from([1, 1, 2]))) for _ in shape)]


def some(*shape, share=0.7):
    return torch.rand(shape) < share


def padding(batch, tokens):
    return torch.arange(tokens) < torch.randint(tokens + 1, (batch, 1))


def awkward_columns(dtype):
    x = torch.randn(700, 21, dtype=torch.float64)
    x[:, 1], x[:, 2], x[:, 3], x[:, 4] = 0, 0.3, x[:, 3] + 1e4, x[:, 4].relu()
    x[:, 5], x[:, 6], x[:, 7] = x[:, 5] * 1e30, x[:, 6] * 1e-30, math.nan
    x[0, 8], x[699, 9], x[350, 10], x[3, 11], x[5, 20] = 1e9, -1e25, math.inf, math.nan, -math.inf
    x[:350, 12] += 1e6
    return x.to(dtype)


# A tensor, its channel dimension and a mask.
CHANNELS = {
    "channels first": lambda: (torch.randn(5, 9_001), 0, None),
    "nchw": lambda: (torch.randn(6, 7, 41, 43), 1, None),
    "nchw, small maps": lambda: (torch.randn(6, 300, 3, 3).relu(), 1, some(6)),
    "channels-last": lambda: (torch.randn(3, 20, 30, 33).permute(0, 3, 1, 2), 1, None),
    "three channels last": lambda: (torch.randn(30_000, 3), 1, some(30_000)),
    "tokens": lambda: (torch.randn(9, 500, 17) + 5, 2, padding(9, 500)),
    "wide rows": lambda: (torch.randn(3, 11, 600), 2, some(3, 11)),
    "several bands": lambda: (torch.randn(3, 4_100).bfloat16(), 1, None),
    "tokens first in memory": lambda: (torch.randn(50, 4, 32).transpose(0, 1), 2, some(4, 50)),
    "sliced rows": lambda: (torch.randn(40, 6, 90)[:, 1:, 7:47], 2, some(5, 40).T),
    "every other channel": lambda: (torch.randn(200, 40)[:, ::2], 1, None),
    "broadcast rows": lambda: (torch.randn(1, 30, 16).expand(4, 30, 16), 2, some(4, 30)),
    "broadcast channels": lambda: (torch.randn(100, 1).expand(100, 18), 1, None),
    "broadcast, no mask": lambda: (torch.randn(1, 30, 16).expand(4, 30, 16), 2, None),
    "mask of every element": lambda: (torch.randn(300, 33), 1, some(300, 33)),
    "mask over the channels": lambda: (torch.randn(9, 8, 700), 1, some(9, 8)),
    "nothing kept": lambda: (torch.randn(9, 16), 1, some(9, share=0)),
    "nan under the mask": lambda: (
        planted(torch.randn(40, 16), slice(20), math.nan),
        1,
        torch.arange(40) >= 20,
    ),
    "one dimension": lambda: (torch.randn(19), 0, None),
    "no rows": lambda: (torch.randn(0, 16), 1, None),
    "integers": lambda: (torch.randint(-9, 9, (300, 18)), 1, some(300)),
    **{f"awkward {d}": lambda d=d: (awkward_columns(d), 1, None) for d in FLOATS},
    "awkward rows": lambda: (awkward_columns(torch.float32).T.contiguous(), 0, None),
}
