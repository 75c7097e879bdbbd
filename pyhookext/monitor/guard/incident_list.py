"""A monitor's incidents: in memory, in its record, and as files beside its log."""

from dataclasses import replace
from pathlib import Path

from pyhookext.errors import Error, warn_without_raising
from pyhookext.incidents.explain import MOST_BYTES, held_bytes
from pyhookext.monitor.recorder import Recorder
from pyhookext.record.incident import Incident, as_event

_MOST_OF_A_KIND, _MOST_FILES = 100, 10
_FOLDER = "incidents"


class IncidentList:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.kept: list[Incident] = []
        # The log's, if there is one.
        self.folder: Path | None = None

    def has_room(self, kind: str) -> bool:
        return sum(each.kind == kind for each in self.kept) < _MOST_OF_A_KIND

    def add(self, incident: Incident) -> Incident:
        """Returns it with what there is to say about its keeping."""
        if not self.has_room(incident.kind):
            return incident
        if self.folder and held_bytes(incident):
            incident = self._saved(incident, self.folder / _FOLDER)
        self.kept.append(incident)
        if not self.has_room(incident.kind):
            last = f"This is number {_MOST_OF_A_KIND} of its kind, and later ones are not kept."
            self.kept[-1] = incident.noting(last)
        if sum(map(held_bytes, self.kept)) > MOST_BYTES:
            self.kept[-1] = replace(self.kept[-1], inputs=None, _replay=None)
        self._recorder.events.append(as_event(self.kept[-1]))
        return incident

    def _saved(self, incident: Incident, folder: Path) -> Incident:
        rank = "" if incident.rank is None else f"-rank-{incident.rank}"
        path = folder / f"step-{incident.step}-{incident.kind}{rank}.pt"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if len(list(folder.glob("*.pt"))) >= _MOST_FILES:
                return incident
            incident.save(path)
        except (OSError, RuntimeError, Error) as error:
            self.folder = None
            warn_without_raising(f"The batches of incidents are not saved with the log: {error}")
            return incident
        return incident.noting(f"Its batch is in {_FOLDER}/{path.name}, in the run's folder.")
