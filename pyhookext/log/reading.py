"""Reads a log's attempts, ranks and segments as one run. Tables are read when they are wanted."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from pyhookext.errors import InvalidValueError, warn_without_raising
from pyhookext.hooks.sites import Site, Sites
from pyhookext.kernels import moments, site_state
from pyhookext.log.folder import Writer, WriterFiles
from pyhookext.log.liveness import State
from pyhookext.log.segment import DamagedSegmentError, SegmentFile, Span
from pyhookext.log.thinning import thinned
from pyhookext.record.merge import merge, without_copies
from pyhookext.record.record import Record, RunInfo, Window
from pyhookext.record.rows import ALL_STEPS, SiteRows, integers
from pyhookext.text import printable

# A log of up to this many bytes is read and checked whole when it is opened.
SMALL = 2**26
# A history of more rows is thinned for the findings and the page.
MOST_ROWS = 2**20
_RECENT_STEPS = 200
# Of its ranks' states, a run has the first.
_STATES = ("running", "silent", "killed", "closed")
# The windows of all sites together.
_WINDOW_BUDGET, _FEWEST_WINDOWS, _MOST_WINDOWS = 10_000, 8, 64


@dataclass(eq=False)
class _Segment:
    path: Path
    writer: Writer
    span: Span
    # A later attempt has replaced the steps from here on.
    cut: float
    index: Mapping[Site, int]
    run: RunInfo
    history_rows: int
    checksum: str
    # None for a file that stays on disk.
    file: SegmentFile | None


class Log:
    """The log as it was when it was opened."""

    def __init__(
        self, folder: Path, writers: Mapping[Writer, WriterFiles], states: Mapping[Writer, State]
    ) -> None:
        self.folder = folder
        # The files that could not be read, and the sign of each.
        self.damaged: dict[str, str] = {}
        self._segments: list[_Segment] = []
        paths = [path for files in writers.values() for path in files.segments.values()]
        self._small = sum(path.stat().st_size for path in paths if path.exists()) <= SMALL
        # The step at which each writer began.
        self.starts: dict[Writer, int] = {}
        records: dict[Writer, Record] = {}
        for writer in sorted(writers, key=lambda each: (-each.attempt, each.rank)):
            later = (start for each, start in self.starts.items() if each.follows(writer))
            if record := self._open(writer, writers[writer], min(later, default=math.inf)):
                records[writer] = record
        for _, attempt in itertools.groupby(list(records), lambda each: each.attempt):
            ranks = list(attempt)
            records.update(zip(ranks, without_copies([records[x] for x in ranks]), strict=True))
        self._own_sites = {writer: set(record.index) for writer, record in records.items()}
        self._segments.sort(key=lambda each: each.span.first)
        latest = (x for x in writers if not any(each.follows(x) for each in writers))
        self.state = min((states[each] for each in latest), key=_STATES.index)
        # All but the history and the histograms.
        self.totals = self._with_channels(_as_one(records), writers)

    @cached_property
    def with_histograms(self) -> Record:
        record, binning = self.totals, self.totals.run.binning
        # A histogram cannot be cut, so that of a window which a later attempt began in is left out.
        segments = [x for x in self._segments if x.span.last < x.cut and x.run.binning == binning]
        if binning is None or not record.sites:
            return record
        width = binning.n + 2
        total = record.totals.new_zeros(len(record.sites), width)
        counters, windows = torch.empty_like(total), []
        for first, last, group in _windows(segments, len(record.sites)):
            counters.zero_()
            for rows in (self._rows(each, "histograms", record.index) for each in group):
                counters.view(-1).index_add_(0, rows.sites * width + rows.keys, rows.values)
            total += counters
            windows.append(Window(first, last, SiteRows.occupied(counters)))
        histograms = SiteRows.occupied(total)
        return replace(
            record,
            histograms=replace(histograms, keys=histograms.keys.long()),
            windows=tuple(each for each in windows if len(each.histograms.keys)),
        )

    @cached_property
    def record(self) -> Record:
        """With the whole history, unless the run `is_long`."""
        record = self.with_histograms
        if not self.is_long:
            return replace(record, history=self.history(list(record.index)))
        chunks, count = self.chunks(record.index), len(record.sites)
        return replace(record, history=thinned(chunks, count, self.stride, self._whole_from))

    def sample(self) -> Record:
        """A thinned `record` without the steps that it has only because they stand out."""
        rows = self.record.history
        kept = (rows.keys % self.stride == 0) | (rows.keys >= self._whole_from)
        return replace(self.record, history=rows.where(kept))

    @cached_property
    def stride(self) -> int:
        """Of a thinned history. It shares no factor with the usual periods of a training loop."""
        run = self.totals.run
        least = math.ceil((run.steps - self._segments[0].span.first) / run.every / self._stretches)
        return run.every * next(n for n in itertools.count(least) if math.gcd(n, 210) == 1)

    @property
    def _stretches(self) -> int:
        return max(MOST_ROWS // 3 // max(len(self.totals.sites), 1), 100)

    @property
    def _whole_from(self) -> int:
        return self.totals.run.steps - min(_RECENT_STEPS, self._stretches) * self.totals.run.every

    @cached_property
    def is_long(self) -> bool:
        rows: dict[int, int] = {}
        for each in self._segments:
            rows[each.writer.rank] = rows.get(each.writer.rank, 0) + each.history_rows
        return max(rows.values(), default=0) > MOST_ROWS

    def history(self, sites: Sequence[Site], steps: range = ALL_STEPS) -> SiteRows:
        """Of these sites, every recorded one of `steps`."""
        chunks = self.chunks({site: place for place, site in enumerate(sites)}, steps)
        return SiteRows.summed([SiteRows.none(len(sites), moments.WORDS), *chunks])

    def chunks(self, index: Mapping[Site, int], steps: range = ALL_STEPS) -> Iterator[SiteRows]:
        """The history of the sites in `index`, some steps at a time, each with all of its ranks."""
        pending: list[SiteRows] = []
        segments = [
            x for x in self._segments if x.span.last >= steps.start and x.span.first < steps.stop
        ]
        nexts = [*(each.span.first for each in segments[1:]), math.inf]
        for segment, following in zip(segments, nexts, strict=False):
            rows = SiteRows.summed([*pending, self._rows(segment, "history", index).among(steps)])
            shared = rows.keys >= min(following, 2**62)
            pending = [rows.where(shared)] if shared.any() else []
            yield rows.where(~shared) if pending else rows

    def _open(self, writer: Writer, files: WriterFiles, cut: float) -> Record | None:
        """What is left of one writer's steps."""
        parts: list[Record] = []
        numbers = sorted(files.segments, reverse=True)
        for number in numbers:
            path = files.segments[number]
            try:
                # The last one is replaced while the run goes on.
                in_memory = self._small or number == numbers[0]
                file = SegmentFile(path, in_memory)
                self.starts[writer] = file.span.start
                if file.span.first >= cut:
                    continue
                record = _before(cut, file, in_memory)
            except DamagedSegmentError as error:
                self._note_damage(path, str(error))
                continue
            index = record.index
            if self._segments and (known := self._segments[-1].index) == index:
                index = known  # type: ignore[assignment]
            facts = file.span, cut, index, record.run, file.history_rows, file.checksum
            self._segments.append(_Segment(path, writer, *facts, file if in_memory else None))
            # The latest knows best what was chosen, and why some of it has no data.
            bare = Sites.from_dicts({"ats": record.chosen.ats})
            parts.append(replace(record, chosen=bare) if parts else record)
            if len(parts) == 32:
                parts = [merge(*parts)]
        if self.starts.get(writer, 0) < cut:
            for number, earlier in itertools.pairwise([files.closed_after or 0, *numbers, -1]):
                if earlier + 1 < number:
                    more = f", like the {gap} after it" if (gap := number - earlier - 2) else ""
                    path = self.folder / writer.segment(earlier + 1)
                    self._note_damage(path, f"it is missing{more}")
        return merge(*parts) if parts else None

    def _with_channels(self, record: Record, writers: Mapping[Writer, WriterFiles]) -> Record:
        """Those of the last attempt, which hold what it took over from a `state_dict()`."""
        last, ranks = max((each.attempt for each in self.starts), default=0), []
        for path in (files.channels for each, files in writers.items() if each.attempt == last):
            try:
                ranks += [SegmentFile(path, in_memory=True).whole()] if path else []
            except DamagedSegmentError as error:
                self._note_damage(path or self.folder, str(error))
        if not ranks:
            return record
        found = merge(*without_copies(ranks))
        found = found.select(place for site, place in found.index.items() if site in record.index)
        places, sites = [record.index[site] for site in found.index], list(record.sites)
        for place, info in zip(places, found.sites, strict=True):
            sites[place] = sites[place]._replace(remarks=sites[place].remarks | info.remarks)
        channels = found.channels.placed(len(sites), integers(places))
        return replace(record, sites=tuple(sites), channels=channels)

    def _rows(self, segment: _Segment, table: str, index: Mapping[Site, int]) -> SiteRows:
        own = self._own_sites[segment.writer]
        sites = [site for site in index if site in segment.index and site in own]
        places = [segment.index[site] for site in sites]
        everything = places == list(range(len(segment.index)))
        try:
            file = segment.file or SegmentFile(segment.path, in_memory=False)
            if file.checksum != segment.checksum:
                raise DamagedSegmentError("it has changed since the log was opened")
            rows = file.rows(table, None if everything else integers(places))
        except DamagedSegmentError as error:
            self._note_damage(segment.path, str(error))
            return SiteRows.none(len(index), *([moments.WORDS] if table == "history" else []))
        if segment.span.last >= segment.cut:
            rows = rows.where(rows.keys < segment.cut)
        return rows.placed(len(index), integers([index[site] for site in sites]))

    def _note_damage(self, path: Path, sign: str) -> None:
        if path.name not in self.damaged:
            self.damaged[path.name] = sign
            message = f"The segment {path} is damaged ({sign}). The run is read without it."
            warn_without_raising(printable(message))


def up_to_attempt(writers: Mapping[Writer, WriterFiles], attempt: int) -> dict[Writer, WriterFiles]:
    if attempt not in (known := sorted({each.attempt for each in writers})):
        raise InvalidValueError(
            f"Expected one of the attempts {', '.join(map(str, known))}, but found {attempt!r}."
        )
    return {each: files for each, files in writers.items() if each.attempt <= attempt}


def _before(cut: float, file: SegmentFile, check_all: bool) -> Record:
    """A segment without its tables, and without the steps from `cut` on."""
    record = file.whole() if check_all else file.totals()
    kept = replace(
        Record.blank(record.run, record.chosen, record.sites),
        totals=record.totals,
        onsets=record.onsets,
        events=tuple(each for each in record.events if each.step < cut),
        run=record.run._replace(steps=int(min(record.run.steps, cut))),
    )
    if file.span.last < cut:
        return kept
    history = file.rows("history")
    onsets = record.onsets * (record.onsets[..., site_state.ONSET_STEP, None] < int(cut))
    return replace(kept, totals=history.where(history.keys < int(cut)).totals(), onsets=onsets)


def _as_one(records: Mapping[Writer, Record]) -> Record:
    """The last attempt comes first, and gives the settings."""
    if not records:
        return Record.blank(RunInfo(None), Sites.from_dicts({"ats": ["output", "grad_output"]}))
    record = merge(*records.values())
    record = record.select(moments.count_of(record.moments).nonzero()[:, 0].tolist())
    return replace(record, run=record.run._replace(ranks=next(iter(records)).ranks))


def _windows(segments: list[_Segment], sites: int) -> Iterator[tuple[int, int, list[_Segment]]]:
    """Each rank ends its windows by its own clock, so the others join those of the first."""
    ordered = sorted(segments, key=lambda each: (each.writer.rank, each.span.first))
    spans = [each.span for each in ordered if each.writer.rank == ordered[0].writer.rank]
    most = min(max(_WINDOW_BUDGET // sites, _FEWEST_WINDOWS), _MOST_WINDOWS)
    firsts = sorted({each.first for each in spans})
    if len(firsts) > most:
        width = (firsts[-1] - firsts[0]) // most + 1
        firsts = sorted({(x - firsts[0]) // width: x for x in reversed(firsts)}.values())
    groups: list[list[_Segment]] = [[] for _ in firsts]
    for each in segments:
        middle = (each.span.first + each.span.last) // 2
        groups[max(bisect.bisect_right(firsts, middle) - 1, 0)].append(each)
    ends = [*firsts[1:], math.inf]
    for first, end, group in zip(firsts, ends, groups, strict=False):
        yield first, int(min(max((x.span.last for x in group), default=first), end - 1)), group
