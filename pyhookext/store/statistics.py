"""How a shard holds the statistics of a stream, and how those of several shards are merged.

Each stream has a record of its own, so that reading one layer decodes no other. Its columns are
packed into one tensor, since an entry for each would make the shard's header seven times as long.
"""

import itertools
import json
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from pyhookext.kernels.binning import LogBins
from pyhookext.kernels.state import State
from pyhookext.record import codec
from pyhookext.record.merge import merge
from pyhookext.record.record import Record
from pyhookext.statistics.stats import Stats
from pyhookext.store.fingerprints import host_bytes
from pyhookext.store.manifest import Stream, dtype_name
from pyhookext.store.shards import StreamReader


def encoded(stream: Stream, state: State) -> dict[str, Tensor]:
    columns = codec.encode(Record.of_states({stream[:2]: state}))
    index = {name: [dtype_name(x.dtype), x.shape] for name, x in columns.items()}
    data = b"".join([json.dumps(index).encode(), b"\n", *map(host_bytes, columns.values())])
    return {"record": torch.frombuffer(bytearray(data + bytes(-len(data) % 8)), dtype=torch.int64)}


def merged(readers: Iterable[StreamReader]) -> Stats:
    records, total = map(_decoded, readers), list[Record]()
    # A few at a time, so that memory does not grow with the store.
    while some := list(itertools.islice(records, 64)):
        total = [merge(*total, *some)]
    return total[0].stats(0)


def _decoded(reader: StreamReader) -> Record:
    with codec.reading(str(reader.path)):
        if not (packed := reader.fields("record")):
            return _of_version_1(reader)
        index = host_bytes(packed[0]).partition(b"\n")[0]
        unread, columns = packed[0].view(torch.uint8)[len(index) + 1 :], {}
        for name, (kind, shape) in json.loads(index).items():
            size = math.prod(shape) * vars(torch)[kind].itemsize
            column, unread = unread[:size].clone(), unread[size:]
            columns[name] = column.view(vars(torch)[kind]).view(shape)
        return codec.decode(columns, str(reader.path))


def _of_version_1(reader: StreamReader) -> Record:
    words, (occupied, counts), *channels = reader.fields("moments", "histogram", "channels")
    counters = counts.new_zeros(LogBins.n + 2).index_add_(0, occupied, counts)
    state = State(words, counters, LogBins(), channels=next(iter(channels), None))
    return Record.of_states({reader.stream[:2]: state})
