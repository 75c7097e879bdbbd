"""Merges the records of all processes, in four collectives.

Each site is merged by one rank and then shared, so a rank's memory does not grow with the number
of ranks.
"""

import io
import zlib
from dataclasses import replace

import torch
import torch.distributed as dist

from pyhookext.hooks.sites import Sites
from pyhookext.ranks import collective_device, rank_and_count
from pyhookext.record import codec
from pyhookext.record.merge import merge, without_copies
from pyhookext.record.record import Record, SiteInfo


def merge_ranks(own: Record) -> Record:
    if (count := rank_and_count()[1]) == 1:
        return own
    shares: list[list[int]] = [[] for _ in range(count)]
    for site, place in own.index.items():
        shares[zlib.crc32(ascii(site).encode()) % count].append(place)
    bare = replace(own, events=(), chosen=Sites.from_dicts({"ats": own.chosen.ats}))
    received = map(_unpack, _exchange([_pack(bare.select(share)) for share in shares]))
    mine = replace(merge(*without_copies(list(received))), chosen=own.chosen, events=own.events)
    everyone = merge(*map(_unpack, _exchange([_pack(mine)] * count)))
    return replace(everyone, run=everyone.run._replace(ranks=count))


def with_tensor_parallel_parts(record: Record, leader: int | None) -> Record:
    """Marks the plain tensors of ranks that share a batch, of which `leader` is the first.

    Nothing on such a tensor says whether it is a copy or a shard, but copies have the same figures
    to the bit. So have the shards of a constant: its gradient goes by the layer's own values.
    """
    if leader is None:
        return record
    words, varied = record.totals.tolist(), (record.moments.min < record.moments.max).tolist()

    def marked(info: SiteInfo) -> SiteInfo:
        for site in (info.site, (info.name, info.at.removeprefix("grad_"))):
            if (place := record.index.get(site)) is not None and varied[place]:
                return info._replace(part=(-1 - leader, zlib.crc32(str(words[place]).encode())))
        return info._replace(remarks=info.remarks | {"ranks_unsure"})

    return replace(record, sites=tuple(marked(x) if x.part is None else x for x in record.sites))


def _pack(record: Record) -> bytes:
    buffer = io.BytesIO()
    torch.save(codec.encode(record), buffer)
    return buffer.getvalue()


def _unpack(message: bytes) -> Record:
    return codec.decode(torch.load(io.BytesIO(message), weights_only=True), "A rank's record")


def _exchange(messages: list[bytes]) -> list[bytes]:
    """Sends one message to each rank, and returns the one from each."""
    device, sizes = collective_device(), [len(each) for each in messages]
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
