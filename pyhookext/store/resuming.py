"""Takes up an earlier run: checks its batches and its rows, and makes lost shards anew."""

import itertools
from collections.abc import Iterator

import torch

from pyhookext.errors import InvalidValueError, notify
from pyhookext.store.batches import Batch, copied
from pyhookext.store.manifest import Manifest, Shard
from pyhookext.store.passes import relative_error
from pyhookext.store.shards import StreamReader, intact_header
from pyhookext.store.splitting import Splitter
from pyhookext.store.writing import ShardBuffer

# What another machine or another number of threads may change in float32.
_LEAST_TOLERANCE = 1e-5
_OTHER_DATA = (
    "it was collected from other data. Expected the same batches and masks, but {}. A loader that "
    "shuffles or augments needs the same seed, and an iterator must start from its beginning"
)
_OTHER_CODE = (
    "a stored batch was run again, and {}. The model's code or configuration has changed, or the "
    "precision in which it computes"
)


def catch_up(
    manifest: Manifest, batches: Iterator[Batch], splitter: Splitter, dtype: torch.dtype | None
) -> None:
    """Takes the stored batches from `batches`."""
    splitter.skipped.update(*[each.skipped for each in manifest.shards[-1:]])
    seen, is_checked, remade = 0, False, []
    try:
        for shard in manifest.shards:
            lost = intact_header(manifest.shard_path(shard.number), shard) is None
            buffer, change = ShardBuffer(shard.number, dtype), None
            for batch in itertools.islice(batches, shard.batches):
                if not (lost or is_checked):
                    is_checked, change = _rerun(manifest, shard, batch, splitter)
                elif splitter.runner.is_sharded and not lost:
                    splitter.split(batch)
                buffer.add(batch.digest, splitter.split(batch) if lost else {})
            first, seen = seen, seen + len(buffer.digests)
            if len(buffer.digests) < shard.batches:
                raise manifest.refusal(_OTHER_DATA.format(f"this call ends after {seen:,}"))
            if buffer.data != shard.data:
                sign = f"they first differ among numbers {first:,} to {seen - 1:,}"
                raise manifest.refusal(_OTHER_DATA.format(sign))
            if change:
                raise manifest.refusal(_OTHER_CODE.format(change))
            if lost:
                remade.append(buffer.write(manifest, splitter.skipped.copy()))
        if manifest.finished and next(batches, None) is not None:
            sign = f"it is complete with {seen:,}, and this call has more"
            raise manifest.refusal(_OTHER_DATA.format(sign))
    except InvalidValueError:
        for shard in remade:
            manifest.shard_path(shard.number).unlink()
        raise
    # Only here is it known that they belong with the others.
    for shard in remade:
        manifest.shards[shard.number] = manifest.add(shard)
    splitter.masked |= {s: x.masked for each in manifest.shards for s, x in each.parts.items()}


def _rerun(
    manifest: Manifest, shard: Shard, batch: Batch, splitter: Splitter
) -> tuple[bool, str | None]:
    """Whether `batch`, before which `shard` has no rows, has any, and how they have changed."""
    found, again = splitter.split(batch._replace(inputs=copied(batch.inputs))), None
    for stream in dict.fromkeys([*found, *shard.parts]):
        if stream[:2] in manifest.shards[-1].skipped or (
            stream in found and not len(found[stream].rows)
        ):
            continue
        if stream not in shard.parts:
            return True, f"{stream} is not among its stored rows"
        reader = StreamReader(manifest.shard_path(shard.number), shard, stream)
        if stream not in found:
            if torch.isin(reader.fields("samples")[0][:1], batch.samples).any():
                return True, f"{stream} is missing"
            continue
        rows = found[stream].rows
        try:
            stored = reader.read(reader.map(), torch.arange(len(rows), device="cpu")).rows
        except IndexError:
            stored = rows[:0]
        is_cast = (
            bool(manifest.recipe.dtype) and rows.is_floating_point() and rows.dtype != stored.dtype
        )
        if stored.shape != rows.shape or (stored.dtype != rows.dtype and not is_cast):
            return True, f"{stream} has other rows than those stored"
        slack = torch.finfo(stored.dtype).eps if is_cast else 0
        error = relative_error(rows.to(stored.dtype), stored, slack)
        if error > max(4 * splitter.runner.epsilon(rows), _LEAST_TOLERANCE):
            again = again or (found if splitter.runner.is_sharded else splitter.split(batch))
            if error > 3 * relative_error(again.get(stream, found[stream]).rows, rows):
                return True, f"{stream} differs from the stored rows by {error:.2g} of their size"
            notify(
                f"The model draws random numbers, so {stream} can be compared with its stored rows "
                "only roughly. Use another folder if its code has changed."
            )
    return any(len(each.rows) for each in found.values()), None
