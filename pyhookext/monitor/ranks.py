"""Merges the records of all processes, in four collectives.

Each site is merged by one rank and then shared, so a rank's memory does not grow with the number
of ranks.
"""

import io
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pyhookext.kernels.binning import Binning
from pyhookext.monitor import saved_state
from pyhookext.monitor.parameters import PARAMETER_ATS
from pyhookext.monitor.saved_state import Saved
from pyhookext.ranks import rank_and_count
from pyhookext.reports.snapshot import Records, merged


class Merged(NamedTuple):
    records: Records
    step: int
    # Each layer's type. Ranks may hold different layers.
    kinds: dict[str, str]


def merge_ranks(own: Merged, binning: Binning | None) -> Merged:
    rank, count = rank_and_count()
    if count == 1:
        return own

    def pack(records: Records, step: int, kinds: dict[str, str]) -> bytes:
        buffer = io.BytesIO()
        torch.save((saved_state.encode(Saved(records, step, rank), binning), kinds), buffer)
        return buffer.getvalue()

    def unpack(message: bytes) -> Merged:
        state, kinds = torch.load(io.BytesIO(message), weights_only=True)
        saved = saved_state.decode(state, binning)
        return Merged(saved.records, saved.step, kinds)

    shares: list[Records] = [{} for _ in range(count)]
    for site, record in own.records.items():
        shares[zlib.crc32(ascii(site).encode()) % count][site] = record
    received = list(map(unpack, _exchange([pack(share, 0, {}) for share in shares])))
    mine = merged(*_without_replicas([each.records for each in received]))
    everyone = list(map(unpack, _exchange([pack(mine, own.step, own.kinds)] * count)))
    return Merged(
        merged(*(each.records for each in everyone)),
        max(each.step for each in everyone),
        {name: kind for each in everyone for name, kind in each.kinds.items()},
    )


def _without_replicas(by_rank: list[Records]) -> list[Records]:
    """Each part of a parameter counts once, from the first rank that holds it."""
    first: dict[Any, int] = {}
    return [
        {
            site: record
            for site, record in records.items()
            if site[1] not in PARAMETER_ATS or first.setdefault((site, record.shard), rank) == rank
        }
        for rank, records in enumerate(by_rank)
    ]


def _exchange(messages: list[bytes]) -> list[bytes]:
    """Sends one message to each rank, and returns the one from each."""
    on_host = "gloo" in dist.get_backend() or dist.get_backend() in ("mpi", "undefined")
    device = "cpu" if on_host else torch.accelerator.current_accelerator()
    sizes = [len(each) for each in messages]
    arriving = torch.empty(len(sizes), dtype=torch.int64, device=device)
    dist.all_to_all_single(arriving, torch.tensor(sizes, device=device))

    lengths = arriving.tolist()
    inbox = bytearray(sum(lengths))
    on_cpu = torch.frombuffer(inbox, dtype=torch.uint8)
    outbox = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(device)
    arrived = on_cpu.to(device)
    dist.all_to_all_single(arrived, outbox, lengths, sizes)
    on_cpu.copy_(arrived)
    stream = io.BytesIO(inbox)
    return [stream.read(length) for length in lengths]
