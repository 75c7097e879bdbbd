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
