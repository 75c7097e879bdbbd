"""What `pyhookext show` prints of one run: its findings, and then how it went."""

from pyhookext.log.reading import Log
from pyhookext.record.record import Record
from pyhookext.reports.findings.columns import floats
from pyhookext.reports.findings.finding import quoted
from pyhookext.reports.printed.overview import overview
from pyhookext.reports.report import Report
from pyhookext.reports.run import Run
from pyhookext.text import counted, printable

_STATES = {
    "running": "running",
    "silent": "not closed, and no sign of life: killed, or a copy of a run that goes on",
    "killed": "killed",
    "closed": "ended",
}
_MOST_LISTED = 5


def summary(run: Report, label: str, table: bool) -> str:
    sections = [str(run)] if table else overview(run._record, run.findings, whole=False)
    lines = [*status(run, label), *([] if table else _extremes(run._totals))]
    return "\n\n".join([*sections, "\n".join(map(printable, lines))])


def status(run: Report, label: str) -> list[str]:
    record = run._totals
    info, sites = record.run, counted(len(record.at(*record.chosen.ats)), "site")
    facts = [counted(info.steps, "step"), *[f"one in {info.every} recorded"] * (info.every > 1)]
    facts += [sites, *[f"{info.ranks} ranks"] * (info.ranks > 1)]
    if not isinstance(run, Run):
        return [f"{label}: {', '.join(facts)}."]
    lines = [f"{label}: {', '.join(facts)}; {_STATES[run._log.state]}."]
    return lines + [f"  {each}" for each in _remarks(run._log)]


def _extremes(record: Record) -> list[str]:
    sizes, lines = record.figures["rms"].tolist(), []
    for at in record.chosen.ats:
        if places := sorted(floats(record, at), key=sizes.__getitem__):
            ends = dict.fromkeys([places[0], places[-1]])
            shown = (f"{sizes[n]:.3g} in {quoted(record.sites[n].name)}" for n in ends)
            lines.append(f"  RMS at {at}: {' to '.join(shown)}.")
    return lines


def _remarks(log: Log) -> list[str]:
    lines = []
    starts = sorted({writer.attempt: step for writer, step in log.starts.items()}.items())[1:]
    if starts:
        steps = ", ".join(str(step) for _, step in starts[-_MOST_LISTED:])
        earlier = "..., " * (len(starts) > _MOST_LISTED)
        lines.append(f"Resumed at step {earlier}{steps}.")
    ranks = log.totals.run.ranks
    if 0 < (present := len({x.rank for x in log.starts if x.ranks == ranks})) < ranks:
        lines.append(f"The folder holds the log of only {present} of the {ranks} ranks.")
    if log.is_long and log.stride > log.totals.run.every:
        lines.append(
            f"Findings and charts go by one step in {log.stride:,}, the latest steps, and each "
            "site's peaks."
        )
    damaged = sorted(log.damaged.items())
    lines += [f"{name} is damaged ({sign}), and left out." for name, sign in damaged[:_MOST_LISTED]]
    if len(damaged) > _MOST_LISTED:
        lines.append(f"So are {counted(len(damaged) - _MOST_LISTED, 'further segment')}.")
    return lines
