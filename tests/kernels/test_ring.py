import pytest
import torch

from pyhookext.kernels.ring import Ring
from tests.inputs import FLOATS, HARD, every_bit_pattern, random_bits
from tests.reference import assert_same_bits


def round_trip(x, dtype, slots=2):
    ring = Ring(slots, dtype, x.device)
    ring.grow(x.numel() + 3)
    ring.write(x, 1)
    return ring.read(0, x.numel()).view(x.shape)


@pytest.mark.parametrize("case", HARD)
def test_copies_any_tensor(backend, case):
    x = HARD[case]()
    assert_same_bits(round_trip(x, x.dtype), x)
    assert_same_bits(round_trip(x, torch.float16, slots=1), x.half())


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_casts_as_torch_does(backend, source, target):
    exact = torch.cat([every_bit_pattern(dtype).float().sort().values for dtype in FLOATS[2:]])
    ties = exact[1:] / 2 + exact[:-1] / 2
    near = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    edges = torch.tensor([65519.996, 65520.0, -65520.0, 3.4e38])
    x = torch.cat([exact, ties, *near, edges, random_bits(torch.float32)]).to(source)
    assert_same_bits(round_trip(x, target), x.to(target))


def test_the_cursor_moves_without_the_host(backend):
    """As in the replays of a CUDA graph, every write has the same arguments."""
    ring, x = Ring(3, torch.float32, torch.device("cpu")), torch.zeros(5)
    ring.grow(5)
    for value in range(7):
        ring.write(x.fill_(value), 1)
    ring.grow(9)
    assert [ring.read(behind, 5).tolist() for behind in range(3)] == [[v] * 5 for v in (6, 5, 4)]
